// Errors are exceptions inside the plug-in, and statuses in ONNX Runtime.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "hosts/onnxruntime/abi.h"

namespace kvx::ort {

// A valid node that the plug-in cannot serve.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Joins the parts as a stream prints them.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw std::invalid_argument(text(parts...));
}

// The parts name what is not served.
template <class... Parts>
[[noreturn, gnu::cold]] void refuse(const Parts&... parts) {
  throw Refusal(text(parts..., " is not served. Load this model without kvx's library."));
}

// Throws if the runtime reported an error.
void check(const abi::Api* api, abi::Status* status);

// Returns whether the runtime reported no error.
bool succeeded(const abi::Api* api, abi::Status* status) noexcept;

// Turns the exception that is being handled into a status. `subject` starts its message.
abi::Status* current_error(const abi::Api* api, const char* subject) noexcept;

}  // namespace kvx::ort
