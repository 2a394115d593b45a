// Encoders, command buffers and queues.
#include <sys/mman.h>

#include <algorithm>
#include <mutex>

#include "objects.h"

namespace emulator {
namespace {

std::recursive_mutex& queue_mutex = *new std::recursive_mutex;

void run(CommandBuffer& commands) {
  commands.error_code = controls().error_code.exchange(0);
  for (const auto& group : std::exchange(commands.groups, {})) {
    for (auto work = group.rbegin(); work != group.rend() && !commands.error_code; ++work)
      (*work)();
  }
  commands.status = commands.error_code ? CommandBuffer::kFailed : CommandBuffer::kCompleted;
  for (const auto& handler : std::exchange(commands.handlers, {})) handler->call(&commands);
}

void claim_untracked(Buffer& buffer, const std::shared_ptr<Claim>& claim) {
  const std::shared_ptr<const Claim> earlier = std::exchange(buffer.claim, claim).lock();
  require(!earlier || earlier == claim || (claim->written && earlier->written == claim->written),
          "nothing orders two encoders that share an untracked buffer");
}

}  // namespace

std::byte* BufferUse::address() const {
  require(!life.expired(), "a buffer was released before its command buffer had run");
  require(buffer->own || !msync(buffer->data, buffer->size, MS_ASYNC), "pages were unmapped");
  return buffer->data + offset;
}

BufferUse CommandBuffer::use(Buffer* buffer, size_t offset) const {
  require(buffer, "a buffer is nil");
  return {buffer, offset, buffer->life, retains ? retained(buffer) : nullptr};
}

void CommandBuffer::commit() {
  require(status == kOpen && !encoding, "a commit comes too early, or twice");
  const std::lock_guard lock(queue_mutex);
  status = kCommitted;
  queue->committed.push_back(retained(this));
}

void CommandBuffer::wait_until_completed() {
  require(status != kOpen, "a wait for what is not committed never ends");
  ++controls().waits;
  const std::lock_guard lock(queue_mutex);
  while (status == kCommitted) {
    const std::shared_ptr<CommandBuffer> next = queue->committed.front();
    queue->committed.pop_front();
    run(*next);
  }
}

void Encoder::add(std::function<void()> work) {
  require(commands, "an encoder is used after endEncoding");
  if (!is_concurrent) commands->groups.emplace_back();
  commands->groups.back().push_back(std::move(work));
}

void Encoder::add_barrier() {
  require(commands, "an encoder is used after endEncoding");
  if (controls().barriers++ != controls().ignored_barrier) commands->groups.emplace_back();
}

void Encoder::add_launch(std::array<size_t, 3> threadgroups, size_t threads) {
  require(kernel, "a launch has no pipeline");
  const auto [x, y, z] = threadgroups;
  require(x && y && z && std::max({x, y, z}) < 1ul << 32, "an empty or huge grid in", kernel->name);
  require(arguments.size() == kernel->argument_bytes, "wrong arguments for", kernel->name);
  std::array<BufferUse, 31> used;
  for (int i = 1; i < 31; ++i) {
    if (!(kernel->buffers >> i & 1)) continue;
    require(buffers[i].buffer, "a missing buffer in", kernel->name);
    used[i] = buffers[i];
    if (used[i].buffer->is_untracked) claim_untracked(*used[i].buffer, claim);
  }
  ++controls().launches;
  if (threads > 32) {
    controls().most_threadgroups = std::max<long>(controls().most_threadgroups, x * y * z);
  }
  if (controls().skips_kernels) return;
  add([threadgroups, threads, used, code = kernel, values = constants, bytes = arguments,
       until_run = claim] {
    void* addresses[31] = {const_cast<std::byte*>(bytes.data())};
    for (int i = 1; i < 31; ++i) {
      if (used[i].buffer) addresses[i] = used[i].address();
    }
    dispatch(*code, values, addresses, threadgroups, threads);
  });
}

}  // namespace emulator
