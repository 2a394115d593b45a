// What the bindings need of a queue beyond kvx/queue.h.
#pragma once

#include "kvx/queue.h"

namespace kvx::core {

struct QueueAccess {
  // Drops the unfinished calls that this thread has queued, and stops a long one that is running.
  // They change nothing and report no error, and the results that were made for them hold NaN.
  static void cancel(Queue& queue);
};

}  // namespace kvx::core
