#include "formats/table.h"

#include "base/message.h"

namespace kvx {

std::string_view format_name(Format format) {
  if (static_cast<size_t>(format) >= std::size(kFormats)) {
    fail("format ", static_cast<int>(format), " is no value of kvx::Format.");
  }
  return info(format).name;
}

Format parse_format(std::string_view name) {
  const std::string wanted = lowercase_trimmed(name);
  const bool one_word = wanted.find(' ') == wanted.npos;
  std::string names;
  for (const FormatInfo& row : kFormats) {
    if (wanted == row.name || (one_word && row.aliases.find(" " + wanted + " ") != name.npos)) {
      return row.format;
    }
    names += text(names.empty() ? "" : ", ", row.name);
  }
  fail("format '", name, "' is unknown. Choose one of ", names, ".");
}

}  // namespace kvx
