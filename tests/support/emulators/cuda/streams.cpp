#include "streams.h"

#include <condition_variable>

namespace emulator {
namespace {

auto& mutex = *new std::mutex;
auto& progress = *new std::condition_variable;
// Each GPU's default stream comes first. Unlike the real one, it is ordered with no other.
auto& streams = *new std::deque<Stream>{{0, 0}, {1, 1}, {2, 2}};

}  // namespace

std::map<std::string, int64_t>& counts() {
  static auto& all = *new std::map<std::string, int64_t>;
  return all;
}

Call::Call(const char* name) : name_(name), lock_(mutex) { ++counts()[name]; }

std::vector<int>& Call::contexts() {
  thread_local std::vector<int> stack;
  return stack;
}

int Call::gpu() const {
  require(!contexts().empty(), "there is no current context for", name_);
  return contexts().back();
}

Stream& Call::make_stream() const { return streams.emplace_back(Stream{gpu(), streams.size()}); }

Stream& Call::stream(CUstream handle) const {
  if (!handle || handle == CU_STREAM_LEGACY) return streams[gpu()];
  if (handle == CU_STREAM_PER_THREAD) {
    thread_local Stream* own[std::size(kGpus)] = {};
    return *(own[gpu()] ? own[gpu()] : own[gpu()] = &make_stream());
  }
  Stream& own = *reinterpret_cast<Stream*>(handle);
  require(own.gpu == gpu(), "the stream is another GPU's in", name_);
  return own;
}

bool Call::is_refused(bool for_all_streams) const {
  if (!for_all_streams && mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  bool any = false;
  for (Stream& own : streams) {
    if (own.capture) any = own.capture->is_broken = true;
  }
  return any;
}

void Call::drain(Lock& lock, Stream& stream, uint64_t steps) {
  while (stream.done < steps) {
    if (stream.is_running) {
      open_memory(-1);
      progress.wait(lock);
      continue;
    }
    stream.is_running = true;
    const Step step = std::move(stream.steps.front());
    stream.steps.pop_front();
    step(lock);
    stream.is_running = false;
    ++stream.done;
    progress.notify_all();
  }
}

std::vector<Point> Call::ends_of_streams() const {
  std::vector<Point> ends;
  for (Stream& own : streams) {
    if (own.gpu == gpu()) ends.push_back({&own, own.submitted});
  }
  return ends;
}

// The latest streams first, which is the order least likely to hide a missing wait.
void Call::drain_gpu() {
  for (size_t i = streams.size(); i-- > 0;) {
    if (streams[i].gpu == gpu()) drain(streams[i], streams[i].submitted);
  }
}

void Call::submit(Stream& stream, Step step) {
  if (stream.capture) return stream.capture->steps.push_back(std::move(step));
  stream.steps.push_back(std::move(step));
  ++stream.submitted;
}

void Call::submit_to_gpu(Stream& stream, std::function<void()> work) {
  submit(stream, [gpu = stream.gpu, work = std::move(work)](Lock&) {
    open_memory(gpu);
    work();
  });
}

}  // namespace emulator
