// Streams whose work runs as late as it may, and their capture into graphs.
#pragma once

#include <deque>
#include <functional>
#include <mutex>

#include "emulator.h"

namespace emulator {

using Lock = std::unique_lock<std::mutex>;
using Step = std::function<void(Lock&)>;

struct Graph {
  std::vector<Step> steps;
  bool is_broken = false;
};

struct Stream {
  int gpu;
  uint64_t id;
  std::deque<Step> steps = {};
  uint64_t submitted = 0, done = 0;
  bool is_running = false;
  Graph* capture = nullptr;
};

struct Point {
  Stream* stream;
  uint64_t after;  // this many of its steps
};

struct Event {
  int gpu;
  std::vector<Point> points = {};
};

// One call of the driver.
class Call {
 public:
  explicit Call(const char* name);
  ~Call() { open_memory(-1); }

  static std::vector<int>& contexts();  // this thread's stack of GPUs
  int gpu() const;
  Stream& stream(CUstream handle) const;
  Stream& make_stream() const;

  // Whether a capture forbids a call that allocates or waits. It then breaks that capture.
  // Unless it is `for_all_streams`, a thread in the relaxed mode may make it.
  bool is_refused(bool for_all_streams = false) const;
  static inline thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  void drain(Stream& stream, uint64_t steps) { drain(lock_, stream, steps); }
  std::vector<Point> ends_of_streams() const;
  void drain_gpu();
  static void drain(Lock& lock, Stream& stream, uint64_t steps);
  static void submit(Stream& stream, Step step);
  // With the stream's memory open.
  static void submit_to_gpu(Stream& stream, std::function<void()> work);

 private:
  const char* const name_;
  Lock lock_;
};

}  // namespace emulator
