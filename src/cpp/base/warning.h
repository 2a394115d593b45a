// Telling the user of something that is no error.
#pragma once

#include <array>

namespace kvx {

// Warnings that wait to be told, each once. A message must live as long as the process.
class WarningList {
 public:
  void add(const char* message) noexcept;
  // Removes the oldest message and returns it, or returns null if there is none.
  const char* take() noexcept;

 private:
  std::array<const char*, 8> messages_ = {};  // more than the library has kinds of warnings
};

// Prints a line to stderr, unless a language's bindings collect the warnings.
void warn(const char* message) noexcept;

// From now on, each warning waits in the list of the thread on which it arose.
void collect_warnings() noexcept;
WarningList& thread_warnings() noexcept;

}  // namespace kvx
