#include "metal/memory.h"

#include <algorithm>
#include <mutex>
#include <vector>

#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "metal/commands.h"

namespace kvx::metal {
namespace {

Tensor as_host(Tensor tensor, std::byte* start) {
  tensor.data = start;
  tensor.device = kHost;
  return tensor;
}

// Two steps of a deep model fit within these limits.
constexpr size_t kMostPooledBuffers = 512;
constexpr int64_t kMostPooledBytes = 32 << 20;

struct Pooled {
  Object buffer;
  int64_t bytes;
  int64_t own_references;

  // A launch, or a framework's command buffer, holds a reference until it has run.
  bool is_free() const {
    return buffer.use_count() == 1 && reference_count(buffer.get()) == own_references;
  }
};

struct Pool {
  std::mutex mutex;
  std::vector<Pooled> buffers;  // the latest used last
  int64_t bytes = 0;
};

// It is never destroyed, as tensors may be made until the process ends.
Pool& the_pool() {
  static auto& pool = *new Pool;
  return pool;
}

}  // namespace

Object reusable_buffer(int64_t bytes) {
  if (bytes > kMostPooledBytes / 2) return make_buffer(bytes);
  check_not_forked();
  Pool& pool = the_pool();
  const std::lock_guard lock(pool.mutex);
  const auto fits = [&](const Pooled& pooled) { return pooled.bytes == bytes && pooled.is_free(); };
  if (const auto found = std::ranges::find_if(pool.buffers, fits); found != pool.buffers.end()) {
    std::rotate(found, found + 1, pool.buffers.end());
    return pool.buffers.back().buffer;
  }
  const Object buffer = make_buffer(bytes);
  pool.buffers.push_back({buffer, bytes, reference_count(buffer.get())});
  pool.bytes += bytes;
  while (pool.bytes > kMostPooledBytes || pool.buffers.size() > kMostPooledBuffers) {
    pool.bytes -= pool.buffers.front().bytes;
    pool.buffers.erase(pool.buffers.begin());
  }
  return buffer;
}

void drop_reusable_buffers() noexcept {
  if (find_gpu()->fork_detector.is_in_child()) return;
  Pool& pool = the_pool();
  const std::lock_guard lock(pool.mutex);
  pool.buffers.clear();
  pool.bytes = 0;
}

Tensor tensor_of(Object buffer) {
  Tensor tensor(buffer.get(), kUInt8, {buffer_bytes(buffer.get())});
  tensor.device = kDevice;
  tensor.owner = std::move(buffer);
  return tensor;
}

Tensor allocate(const Tensor& like) {
  Tensor tensor = row_major_like(like);
  const Object buffer = reusable_buffer(row_major_bytes(tensor));
  tensor.data = buffer.get();
  tensor.device = kDevice;
  tensor.owner = buffer;
  return tensor;
}

void check_within_buffer(const Tensor& tensor) {
  if (tensor.size() == 0) return;
  const auto [low, high] = byte_range(tensor);
  const int64_t size = tensor.data ? buffer_bytes(tensor.data) : 0;
  if (low < 0 || high > size || low % tensor.dtype.bytes() != 0) {
    fail("a ", tensor.dtype.name(), " tensor covers the bytes ", low, " to ", high,
         " of a Metal buffer of ", size,
         ". It must lie within it, at a multiple of its element size: pass a copy.");
  }
}

std::optional<Tensor> host_view(const Tensor& tensor) {
  if (tensor.size() == 0) return as_host(tensor, nullptr);
  check_within_buffer(tensor);
  std::byte* const start = contents(tensor.data);
  if (!start) return std::nullopt;
  return as_host(tensor, start);
}

Tensor download(const Tensor& tensor) {
  // Metal copies between buffers in multiples of 4 bytes.
  const auto [low, high] = byte_range(tensor);
  const int64_t first = low / 4 * 4;
  const int64_t bytes = std::min(round_up(high, 4), buffer_bytes(tensor.data)) - first;
  const Object shared = reusable_buffer(bytes);
  copy_now(shared.get(), tensor.data, first, bytes);
  Tensor copy = as_host(tensor, contents(shared.get()));
  copy.byte_offset -= first;
  copy.read_only = true;
  copy.owner = shared;
  return copy;
}

Tensor readable_on_host(const Tensor& tensor) {
  if (is_host(tensor.device)) return tensor;
  const std::optional<Tensor> view = metal::host_view(tensor);
  return view ? *view : download(tensor);
}

}  // namespace kvx::metal
