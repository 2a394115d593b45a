#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kvx/error.h"
#include "kvx/tensor.h"

namespace kvx {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.exceptions(std::ios::badbit);  // or it would swallow std::bad_alloc, and cut the text
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

inline void check_within(const char* operation, const char* name, int64_t value, int64_t least,
                         int64_t most) {
  if (value >= least && value <= most) return;
  fail(operation, ": ", name, " is ", value, " but must be from ", least, " to ", most, ".");
}

std::string shape_text(const Tensor& tensor);  // "(8, 5, 128)"
std::string bytes_text(double bytes);          // "1.5 GiB"
std::string lowercase_trimmed(std::string_view name);

}  // namespace kvx
