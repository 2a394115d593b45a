#include "base/message.h"

#include <iomanip>

namespace kvx {

std::string shape_text(const Tensor& tensor) {
  std::string result = "(";
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    result += text(axis ? ", " : "", tensor.shape[axis]);
  }
  return result + (tensor.ndim == 1 ? ",)" : ")");
}

std::string bytes_text(double bytes) {
  if (bytes < 10240) return text(static_cast<int64_t>(bytes), " bytes");
  const char* prefix = "KMGTPE";
  for (bytes /= 1024; bytes >= 1024 && prefix[1]; bytes /= 1024) ++prefix;
  return text(std::setprecision(4), bytes, " ", *prefix, "iB");
}

std::string lowercase_trimmed(std::string_view name) {
  const size_t first = name.find_first_not_of(" \t\r\n");
  if (first == name.npos) return "";
  std::string result(name.substr(first, name.find_last_not_of(" \t\r\n") - first + 1));
  for (char& letter : result) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return result;
}

}  // namespace kvx
