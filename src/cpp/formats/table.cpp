#include "formats/table.h"

#include <algorithm>

#include "base/message.h"
#include "formats/list.h"

namespace kvx {
namespace {

// In the order of Element.
constexpr DType kElementTypes[] = {kFloat32, kFloat16, kBFloat16, kFloat64,
                                   kFloat8,  kInt8,    kUInt8,    kBool};
static_assert(std::size(kElementTypes) == kAbsent);

template <class Codec>
constexpr FormatInfo row_of(Format format, std::string_view codec) {
  static_assert(Codec::kGroupBytes <= 4 * kGroupValues, "no format is larger than float32");
  static_assert((Codec::kScaling == Scaling::kPerToken) == (Codec::kGreatestCode > 0),
                "kGreatestCode is for formats with a scale for each token, and for those alone");
  static_assert(Codec::kRowShape != RowShape::kAnySize ||
                    Codec::kGroupBytes == kGroupValues * element_bytes(Codec::kCodeType),
                "rows of any size need one element of kCodeType for each value");
  return {.format = format,
          .codec = codec,
          .name = Codec::kName,
          .aliases = Codec::kAliases,
          .code_type = kElementTypes[Codec::kCodeType],
          .row_shape = Codec::kRowShape,
          .header_bytes = Codec::kHeaderBytes,
          .group_bytes = Codec::kGroupBytes,
          .scaling = Codec::kScaling,
          .rotates = Codec::kRotates,
          .keeps_exact_tokens = Codec::kKeepsExactTokens};
}

#define KVX_TABLE_ROW(Codec) row_of<Codec>(Format::k##Codec, #Codec),
constexpr FormatInfo kTable[] = {KVX_FORMATS(KVX_TABLE_ROW)};

constexpr bool is_in_order() {
  for (size_t index = 0; index < std::size(kTable); ++index) {
    if (static_cast<size_t>(kTable[index].format) != index) return false;
  }
  return true;
}
static_assert(is_in_order(), "formats/list.h must follow the order of kvx::Format");

// Kernels copy a tensor's rows unconverted if they have the type of the codes.
constexpr bool has_type_of_another(const FormatInfo& row) {
  return plain_format(row.code_type).value_or(row.format) != row.format;
}
static_assert(std::ranges::none_of(kTable, has_type_of_another),
              "only float32, float16 and bfloat16 may have their own types as kCodeType");

// A value of Format that list.h lacks stops the build here.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
bool is_listed(Format format) {
#define KVX_LISTED_CASE(Codec) case Format::k##Codec:
  switch (format) {
    KVX_FORMATS(KVX_LISTED_CASE)
    return true;
  }
  return false;
}
#pragma GCC diagnostic pop

bool has_name(const FormatInfo& format, const std::string& name) {
  if (name == format.name) return true;
  const bool is_one_word = !name.empty() && name.find(' ') == name.npos;
  return is_one_word && text(" ", format.aliases, " ").find(" " + name + " ") != name.npos;
}

}  // namespace

constinit const std::span<const FormatInfo> kFormats = kTable;

std::string_view format_name(Format format) {
  if (!is_listed(format)) fail("format ", static_cast<int>(format), " is no value of kvx::Format.");
  return info(format).name;
}

Format parse_format(std::string_view name) {
  const std::string wanted = lowercase_trimmed(name);
  std::string names;
  for (const FormatInfo& format : kFormats) {
    if (has_name(format, wanted)) return format.format;
    names += text(names.empty() ? "" : ", ", format.name);
  }
  fail("format '", name, "' is unknown. Choose one of ", names, ".");
}

std::string_view precision_name(Precision precision) {
  if (precision == Precision::kExact) return "exact";
  if (precision == Precision::kFast) return "fast";
  fail("precision ", static_cast<int>(precision), " is no value of kvx::Precision.");
}

Precision parse_precision(std::string_view name) {
  for (const Precision precision : {Precision::kExact, Precision::kFast}) {
    if (lowercase_trimmed(name) == precision_name(precision)) return precision;
  }
  fail("precision '", name, "' is unknown. Choose exact or fast.");
}

Element element_of(DType dtype) {
  const DType* const found = std::ranges::find(kElementTypes, dtype);
  if (found == std::end(kElementTypes)) return kU8;
  return static_cast<Element>(found - kElementTypes);
}

}  // namespace kvx
