// Writing error messages, and throwing them.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#include "kvx/error.h"
#include "kvx/tensor.h"

namespace kvx {

// A stream for one message. Its functions are not inline, as each message would get a copy of them.
class MessageStream {
 public:
  MessageStream();
  ~MessageStream();

  std::ostream& stream() { return stream_; }
  std::string str() const;

 private:
  std::ostringstream stream_;
};

// Joins the parts as a stream prints them, whatever the program's locale is.
template <class... Parts>
std::string text(const Parts&... parts) {
  MessageStream message;
  (message.stream() << ... << parts);
  return message.str();
}

// Throws an Error whose message is the joined parts.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

// Throws std::invalid_argument unless least <= value <= most.
inline void check_within(const char* operation, const char* name, int64_t value, int64_t least,
                         int64_t most) {
  if (value >= least && value <= most) return;
  fail(operation, ": ", name, " is ", value, " but must be from ", least, " to ", most, ".");
}

std::string shape_text(const Tensor& tensor);  // "(8, 5, 128)"
std::string bytes_text(double bytes);          // "1.5 GiB"
std::string lowercase_trimmed(std::string_view name);

}  // namespace kvx
