#pragma once

#include <cstdint>
#include <memory>

#include "kvx/cache.h"

namespace kvx {

namespace core {
struct QueueAccess;
}

// Runs appends and attention in order on a thread of its own, while the caller goes on.
//
// Tensors must stay alive and unchanged until their call has run; those with an owner are kept
// alive. A direct call on a cache first waits for what is queued for that cache. After a call
// fails, the queue skips the rest until `sync`, and the results that it made for them hold NaN.
class KVX_API Queue {
 public:
  Queue();
  // This suits a cache on the CPU beside a model on a GPU. Each call first waits for the work that
  // `stream` (a cudaStream_t) had when the call was queued.
  explicit Queue(void* cuda_stream, int cuda_device = 0);
  // Waits for the queued calls, and drops their error.
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  void append(const Sequence& sequence, int64_t layer, const Tensor& k, const Tensor& v);
  void append(const Batch& batch, int64_t layer, const Tensor& k, const Tensor& v,
              Counts counts = {});
  // The result is valid after `sync`. These throw at once for a bad layer or `q`, as the result's
  // shape comes from those.
  Attention attend(const Sequence& sequence, int64_t layer, const Tensor& q,
                   const AttendOptions& options = {});
  Attention attend(const Batch& batch, int64_t layer, const Tensor& q,
                   const AttendOptions& options = {}, Counts counts = {});

  // Waits for the calls queued so far, and throws what the first failed one threw.
  void sync();
  // Makes the queue's CUDA stream wait for those calls, instead of this thread. It throws for a
  // call that has failed already.
  void sync_stream();

 private:
  friend struct core::QueueAccess;
  class KVX_PRIVATE Worker;
  std::unique_ptr<Worker> worker_;
};

}  // namespace kvx
