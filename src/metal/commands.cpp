#include "metal/commands.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/message.h"
#include "metal/objc.h"

namespace kvx::metal {
namespace {

class PlainEncoder final : public Encoder {
 public:
  explicit PlainEncoder(void* encoder) : encoder_(encoder) {}

  void set_pipeline(void* pipeline) override {
    send<"setComputePipelineState:", void>(encoder_, pipeline);
  }
  void set_bytes(std::span<const std::byte> bytes, int index) override {
    send<"setBytes:length:atIndex:", void>(encoder_, bytes.data(), Unsigned{bytes.size()},
                                           static_cast<Unsigned>(index));
  }
  void set_buffer(void* buffer, int64_t offset, int index) override {
    send<"setBuffer:offset:atIndex:", void>(encoder_, buffer, static_cast<Unsigned>(offset),
                                            static_cast<Unsigned>(index));
  }
  void dispatch(std::array<int64_t, 3> threadgroups, int threads) override {
    const auto [x, y, z] = threadgroups;
    const Size grid{static_cast<Unsigned>(x), static_cast<Unsigned>(y), static_cast<Unsigned>(z)};
    send<"dispatchThreadgroups:threadsPerThreadgroup:", void>(
        encoder_, grid, Size{static_cast<Unsigned>(threads), 1, 1});
  }
  // A serial encoder allows this, and ignores it.
  void barrier() override {
    send<"memoryBarrierWithScope:", void>(encoder_, Unsigned{kBarrierScopeBuffers});
  }

 private:
  void* const encoder_;
};

bool conflict(const Launch& first, const Launch& second) {
  for (const Binding& a : first.buffers) {
    for (const Binding& b : second.buffers) {
      if (a.buffer == b.buffer && (a.is_written || b.is_written)) return true;
    }
  }
  return false;
}

// A barrier comes only before a launch that shares a written buffer with one since the last.
void encode_with_barriers(std::span<const Launch> launches, Encoder& encoder) {
  // This keeps the search short, and a further barrier costs little beside so many launches.
  constexpr size_t kMostConcurrent = 64;
  size_t first = 0;
  for (size_t next = 0; next < launches.size(); ++next) {
    const Launch& launch = launches[next];
    const auto conflicts = [&](const Launch& earlier) { return conflict(earlier, launch); };
    if (next - first == kMostConcurrent ||
        std::ranges::any_of(launches.subspan(first, next - first), conflicts)) {
      encoder.barrier();
      first = next;
    }
    encoder.set_pipeline(launch.pipeline);
    encoder.set_bytes(launch.arguments, 0);
    for (int i = 0; i < std::ssize(launch.buffers); ++i) {
      encoder.set_buffer(launch.buffers[i].buffer.get(), launch.buffers[i].offset, i + 1);
    }
    encoder.dispatch(launch.threadgroups, launch.threads);
  }
}

// torch lends an MPSCommandBuffer, which goes on with another of Metal's after each commit.
void* root_of(void* command_buffer) {
  if (!responds_to<"rootCommandBuffer">(command_buffer)) return command_buffer;
  return send<"rootCommandBuffer">(command_buffer);
}

Unsigned status_of(void* command_buffer) { return send<"status", Unsigned>(command_buffer); }

// A command buffer may not retain its buffers, and a cache may be freed before it has run.
void keep_until_completed(void* command_buffer, std::shared_ptr<std::vector<Launch>> launches) {
  const auto handler = ^(void*) {
    launches->clear();
  };
  send<"addCompletedHandler:", void>(command_buffer, handler);
}

// Metal orders whole encoders only by the tracked buffers that they share, and MLX's are not
// tracked. So all encoders that no call waits for claim to write this one.
void* ordering_buffer() {
  static const Object& buffer = *new Object(make_buffer(0));
  return buffer.get();
}

const char* cause_of(void* error) {
  switch (error ? send<"code", long>(error) : 0) {
    case kCommandBufferErrorAccessRevoked:
    case kCommandBufferErrorNotPermitted:
      return " The system withdrew the GPU, as iOS does from an app in the background.";
    case kCommandBufferErrorOutOfMemory:
      return " The GPU is out of memory: hold fewer tokens, or use a smaller format.";
    case kCommandBufferErrorTimeout:
      return " The work took too long: pass the prompt in smaller chunks.";
    default:
      return "";
  }
}

void* checked(void* object, const char* name) {
  if (!object) fail<DeviceError>("Metal refused a ", name, ". Free some caches.");
  return object;
}

void* new_command_buffer(const Object& queue) {
  check_not_forked();
  return checked(send<"commandBufferWithUnretainedReferences">(queue.get()), "command buffer");
}

struct SharedQueue {
  std::mutex mutex;
  Object queue;
};

// It is never destroyed, as caches may outlive the static destructors.
SharedQueue& the_shared_queue() {
  static auto& instance = *new SharedQueue;
  return instance;
}

// A queue that has failed may refuse all later work.
void forget_if_shared(void* queue) {
  SharedQueue& shared = the_shared_queue();
  const std::lock_guard lock(shared.mutex);
  if (shared.queue.get() == queue) shared.queue.reset();
}

}  // namespace

Submission::Submission(void* command_buffer, const CommandHost* host)
    : command_buffer_([&] {
        const AutoreleaseScope autorelease;
        return retain(root_of(command_buffer));
      }()),
      queue_([&] {
        const AutoreleaseScope autorelease;
        return retain(send<"commandQueue">(command_buffer_.get()));
      }()),
      commit_(host ? host->commit : nullptr),
      committer_(host && host->commits_unasked ? std::this_thread::get_id() : std::thread::id()) {}

bool Submission::is_committed() const {
  return status_of(command_buffer()) >= kCommandBufferStatusCommitted;
}

bool Submission::is_left_to_another_thread() const {
  return committer_ != std::thread::id() && committer_ != std::this_thread::get_id() &&
         !is_committed();
}

void Submission::commit() const {
  if (commit_ && !is_committed()) {
    const AutoreleaseScope autorelease;
    commit_();
  }
  if (is_committed()) return;
  fail<DeviceError>("this call must come after work of the cache's that is in a command buffer",
                    " which is not committed. Commit that first. If it never will be, clear the",
                    " cache.");
}

bool Submission::is_reached() const {
  return status_of(command_buffer()) >= kCommandBufferStatusCompleted;
}

void Submission::wait() const {
  check_not_forked();
  commit();
  const AutoreleaseScope autorelease;
  if (!is_reached()) send<"waitUntilCompleted", void>(command_buffer());
  if (status_of(command_buffer()) != kCommandBufferStatusError) return;
  forget_if_shared(queue());
  void* const error = send<"error">(command_buffer());
  fail<DeviceError>("the GPU failed: ", error_text(error), ".", cause_of(error));
}

Object shared_queue() {
  check_not_forked();
  SharedQueue& shared = the_shared_queue();
  const std::lock_guard lock(shared.mutex);
  if (!shared.queue) {
    // A queue blocks once this many of its command buffers are unfinished. The default is 64, which
    // two steps that do not wait would reach.
    constexpr Unsigned kMostUnfinished = 1024;
    const AutoreleaseScope autorelease;
    shared.queue = adopt(checked(send<"newCommandQueueWithMaxCommandBufferCount:">(
                                     find_gpu()->device.get(), kMostUnfinished),
                                 "command queue"));
  }
  return shared.queue;
}

Object checked_queue(void* queue) {
  check_not_forked();
  const AutoreleaseScope autorelease;
  if (send<"device">(queue) != find_gpu()->device.get()) {
    fail("Cache: metal_queue is not a queue of Metal's default GPU.");
  }
  return retain(queue);
}

void* queue_of_open(void* command_buffer) {
  check_not_forked();
  const AutoreleaseScope autorelease;
  void* const root = root_of(command_buffer);
  if (send<"device">(root) != find_gpu()->device.get()) {
    fail("the command buffer that kvx was given is not one of Metal's default GPU.");
  }
  if (status_of(root) >= kCommandBufferStatusCommitted) {
    fail("the command buffer that kvx was given has been committed. Give it the next, or none.");
  }
  return send<"commandQueue">(root);
}

void encode(std::vector<Launch> given, const OpenCommands& commands) {
  if (given.empty()) return;
  const AutoreleaseScope autorelease;
  const auto launches = std::make_shared<std::vector<Launch>>(std::move(given));
  keep_until_completed(root_of(commands.command_buffer), launches);
  if (commands.encoder || commands.wrapped_encoder) {
    PlainEncoder plain(commands.encoder);
    Encoder& encoder = commands.wrapped_encoder ? *commands.wrapped_encoder : plain;
    encoder.barrier();
    encode_with_barriers(*launches, encoder);
    encoder.barrier();
    return;
  }
  void* const ordering = current_no_wait() ? ordering_buffer() : nullptr;
  void* const own = checked(send<"computeCommandEncoderWithDispatchType:">(
                                commands.command_buffer, Unsigned{kDispatchTypeConcurrent}),
                            "command encoder");
  if (ordering) send<"useResource:usage:", void>(own, ordering, Unsigned{kResourceUsageWrite});
  PlainEncoder encoder(own);
  encode_with_barriers(*launches, encoder);
  send<"endEncoding", void>(own);
}

std::shared_ptr<const Submission> submit(std::vector<Launch> launches, const Object& queue) {
  const AutoreleaseScope autorelease;
  void* const command_buffer = new_command_buffer(queue);
  const auto submission = std::make_shared<Submission>(command_buffer, nullptr);
  encode(std::move(launches), {.command_buffer = command_buffer});
  send<"commit", void>(command_buffer);
  return submission;
}

void copy_now(void* to, void* from, int64_t offset, int64_t bytes) {
  const AutoreleaseScope autorelease;
  void* const command_buffer = new_command_buffer(shared_queue());
  const Submission submission(command_buffer, nullptr);
  void* const blit = checked(send<"blitCommandEncoder">(command_buffer), "command encoder");
  send<"copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:", void>(
      blit, from, static_cast<Unsigned>(offset), to, Unsigned{0}, static_cast<Unsigned>(bytes));
  send<"endEncoding", void>(blit);
  send<"commit", void>(command_buffer);
  submission.wait();
}

}  // namespace kvx::metal
