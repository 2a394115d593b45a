#include "base/message.h"

#include <iomanip>
#include <sstream>

namespace kvx {

void MessagePart::print_words(std::ostream& out, const void* words) {
  out << static_cast<const char*>(words);
}

std::string join_parts(std::initializer_list<MessagePart> parts) {
  std::ostringstream stream;
  // By default, a stream would swallow std::bad_alloc and cut the text short.
  stream.exceptions(std::ios::badbit);
  stream.imbue(std::locale::classic());
  for (const MessagePart& part : parts) part.print(stream);
  return stream.str();
}

std::string shape_text(const Tensor& tensor) {
  std::string result = "(";
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    result += text(axis ? ", " : "", tensor.shape[axis]);
  }
  return result + (tensor.ndim == 1 ? ",)" : ")");
}

std::string bytes_text(double bytes) {
  if (bytes < 10240) return text(static_cast<int64_t>(bytes), " bytes");
  constexpr std::string_view kPrefixes = "KMGTPE";
  size_t prefix = 0;
  double amount = bytes / 1024;
  while (amount >= 1024 && prefix + 1 < kPrefixes.size()) {
    amount /= 1024;
    ++prefix;
  }
  return text(std::setprecision(4), amount, " ", kPrefixes[prefix], "iB");
}

std::string lowercase_trimmed(std::string_view name) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = name.find_first_not_of(kSpaces);
  if (first == name.npos) return "";
  const size_t last = name.find_last_not_of(kSpaces);
  std::string result(name.substr(first, last - first + 1));
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

}  // namespace kvx
