// Writing error messages, and throwing them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <stdexcept>
#include <string>

#include "kvx/error.h"
#include "kvx/tensor.h"

namespace kvx {

// Refers to anything that a stream can print. With these, all messages share one function, where
// each would else have its own.
class MessagePart {
 public:
  template <class Value>
  explicit MessagePart(const Value& value)
      : value_(&value),
        print_([](std::ostream& out, const void* own) { out << *static_cast<const Value*>(own); }) {
  }
  explicit MessagePart(const char* words) : value_(words), print_(print_words) {}

  void print(std::ostream& out) const { print_(out, value_); }

 private:
  static void print_words(std::ostream& out, const void* words);

  const void* value_;
  void (*print_)(std::ostream&, const void*);
};

std::string join_parts(std::initializer_list<MessagePart> parts);

template <class Error>
[[noreturn, gnu::cold, gnu::noinline]] void throw_parts(std::initializer_list<MessagePart> parts) {
  throw Error(join_parts(parts));
}

// Joins the parts as a stream prints them, whatever the program's locale is.
template <class... Parts>
std::string text(const Parts&... parts) {
  return join_parts({MessagePart(parts)...});
}

// Throws an Error whose message is the joined parts.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw_parts<Error>({MessagePart(parts)...});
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
