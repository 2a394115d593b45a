#include "cuda/streams.h"

#include "base/host_tensor.h"
#include "cuda/ops.h"
#include "cuda/work.h"

namespace kvx::cuda {

std::shared_ptr<const Mark> CudaStreams::mark() {
  const Work work(gpu_, Work::kAllowCapture);
  if (work.is_captured()) return nullptr;
  const auto event = std::make_shared<Event>(gpu_);
  event->record(work.stream);
  return event;
}

void CudaStreams::wait_for_mark(const Mark& mark) {
  const Work work(gpu_, Work::kAllowCapture);
  if (!work.is_captured()) static_cast<const Event&>(mark).hold_back(work.stream);
}

std::shared_ptr<const Mark> CudaStreams::mark_for_host() {
  return Signal::after(Work(gpu_).stream);
}

std::atomic<uint32_t>& CudaStreams::make_counter() {
  const InContext current(gpu_);
  const std::lock_guard lock(counters_mutex_);
  if (unused_counters_.empty()) {
    constexpr size_t kCountersPerPage = 1024;
    void* page;
    check(driver().cuMemHostAlloc(&page, kCountersPerPage * sizeof(uint32_t),
                                  CU_MEMHOSTALLOC_DEVICEMAP),
          "pin memory");
    unused_counters_ = {static_cast<uint32_t*>(page), kCountersPerPage};
  }
  void* const memory = unused_counters_.data();
  unused_counters_ = unused_counters_.subspan(1);
  return *new (memory) std::atomic<uint32_t>(0);
}

void CudaStreams::wait_for_counter(const std::atomic<uint32_t>& counter, uint32_t value) {
  const Work work(gpu_);
  check(driver().cuStreamWaitValue32(work.stream, address_of(&counter), value,
                                     CU_STREAM_WAIT_VALUE_GEQ),
        "make the stream wait");
}

void CudaStreams::synchronize() {
  const Work work(gpu_);
  if (gpu_.allocator.has_deferred_memory()) {
    gpu_.allocator.collect();  // this waits too
  } else {
    check(driver().cuCtxSynchronize(), "run earlier work");
  }
  raise_fault(gpu_);
}

void CudaStreams::note_foreign_use(const Tensor& tensor, bool on_any_stream) {
  const StreamId stream = on_any_stream ? kAnyStream : Work(gpu_, Work::kAllowCapture).stream_id();
  gpu_.allocator.note_use(tensor.bytes(), stream);
}

void CudaStreams::read_all(const Tensor& row_major) {
  Work work(gpu_);
  work.note_callers_memory(row_major.bytes(), 16);
  const ReadArguments job{row_major.bytes(), row_major_bytes(row_major) / 16,
                          work.scratch<uint32_t>(1)};
  work.launch(gpu_.kernels.read_all, job, {16 * gpu_.multiprocessors, 1, 1});
}

}  // namespace kvx::cuda
