// Telling the user of something that is no error.
#pragma once

namespace kvx {

// Prints a line to stderr, unless a language's bindings collect the warnings. The message must
// live as long as the process.
void warn(const char* message) noexcept;

// From now on, the latest warning waits for `take_warning`, on whichever thread it arose.
void collect_warnings() noexcept;
// Returns null if none is waiting.
const char* take_warning() noexcept;

}  // namespace kvx
