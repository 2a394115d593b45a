// The threads of the program that hosts kvx.
#pragma once

#include "kvx/threads.h"

namespace kvx::capi {

// Returns what kvx_lend_threads or else kvx_set_parallel_for has set, or null.
ThreadHost* supplied_threads();

}  // namespace kvx::capi
