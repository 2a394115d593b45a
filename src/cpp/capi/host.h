// What the host has supplied: its parallel-for.
#pragma once

#include "kvx/threads.h"

namespace kvx::capi {

ThreadHost* supplied_threads();

}  // namespace kvx::capi
