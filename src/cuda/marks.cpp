#include "cuda/marks.h"

#include "cuda/gpu.h"

namespace kvx::cuda {

Event::Event(Gpu& gpu) : gpu_(gpu) {
  Events& events = gpu.events;
  const std::lock_guard lock(events.mutex);
  if (!events.idle.empty()) {
    handle_ = events.idle.back();
    events.idle.pop_back();
    return;
  }
  if (events.idle.capacity() <= events.made) events.idle.reserve(2 * events.made + 16);
  check(driver().cuEventCreate(&handle_, CU_EVENT_DISABLE_TIMING), "make an event");
  ++events.made;
}

Event::~Event() {
  // In a forked child, the mutex may be held by a thread that does not exist.
  if (is_forked_child()) return;
  const std::lock_guard lock(gpu_.events.mutex);
  gpu_.events.idle.push_back(handle_);
}

void Event::record(CUstream stream) {
  check(driver().cuEventRecord(handle_, stream), "mark the stream");
  is_recorded_ = true;
}

bool Event::try_to_record_all_streams() {
  const auto record = driver().cuCtxRecordEvent;
  is_recorded_ = record && record(gpu_.context, handle_) == CUDA_SUCCESS;
  return is_recorded_;
}

void Event::hold_back(CUstream stream) const {
  if (is_recorded_) check(driver().cuStreamWaitEvent(stream, handle_, 0), "order two streams");
}

bool Event::is_reached() const {
  if (!is_recorded_) return true;
  const InContext current(gpu_);
  const CUresult result = driver().cuEventQuery(handle_);
  if (result != CUDA_ERROR_NOT_READY) check(result, "run earlier work");
  return result == CUDA_SUCCESS;
}

void Event::wait() const {
  if (!is_recorded_) return;
  const InContext current(gpu_);
  check(driver().cuEventSynchronize(handle_), "run earlier work");
}

std::shared_ptr<const Signal> Signal::after(CUstream stream) {
  using Owner = std::shared_ptr<Signal>;
  const Owner signal = std::make_shared<Signal>();
  // The callback gets an owner of its own, as the caller may drop the signal before it runs.
  auto callbacks_owner = std::make_unique<Owner>(signal);
  const auto callback = [](CUstream, CUresult result, void* argument) {
    const std::unique_ptr<Owner> owner(static_cast<Owner*>(argument));
    Signal& reached = **owner;
    reached.result_ = result;
    reached.result_.notify_all();
  };
  check(driver().cuStreamAddCallback(stream, callback, callbacks_owner.get(), 0),
        "mark the stream");
  callbacks_owner.release();
  return signal;
}

void Signal::wait() const {
  result_.wait(CUDA_ERROR_NOT_READY);
  check(result_, "run earlier work");
}

}  // namespace kvx::cuda
