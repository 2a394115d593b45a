// Helpers that turn the failures of system calls into std::system_error.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>

namespace kvx {

[[noreturn]] inline void throw_system_error(int code) {
  throw std::system_error(code, std::generic_category());
}

// Returns the result of call(), which is repeated if a signal interrupts it. A negative one throws.
template <class Call>
auto checked_system_call(const Call& call) {
  for (;;) {
    const auto result = call();
    if (result >= 0) return result;
    if (errno != EINTR) throw_system_error(errno);
  }
}

// Refuses a path with a null character, as the system would silently use only its start.
inline const char* c_path(const std::string& path) {
  if (path.find('\0') != path.npos) throw_system_error(EINVAL);
  return path.c_str();
}

}  // namespace kvx
