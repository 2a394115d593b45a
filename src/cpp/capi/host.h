// The threads and the command buffers of the program that hosts kvx.
#pragma once

#include "backend/no_wait.h"
#include "kvx/threads.h"

namespace kvx::capi {

// Returns what kvx_lend_threads or else kvx_set_parallel_for has set, or null.
ThreadHost* supplied_threads();
// Returns what kvx_set_metal_commands has set for this thread, or null.
const CommandHost* supplied_commands();

}  // namespace kvx::capi
