// Runs a checked call on kvx's kernels, which read ExecuTorch's caches in place.
#include "attend.h"

#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <cstring>
#include <limits>
#include <numeric>
#include <vector>

#include "kvx/ops.h"
#include "kvx/threads.h"

namespace kvx::executorch_host {
namespace {

// If ExecuTorch was built without a thread pool, this is the calling thread alone.
class ExecuTorchThreads final : public ThreadHost {
 public:
  bool run(int threads, void (*work)(void*), void* argument) noexcept override {
    const auto task = [&](int64_t, int64_t) { work(argument); };
    return ::executorch::extension::parallel_for(0, threads, 1, task);
  }

  int threads() const noexcept override {
    return static_cast<int>(::executorch::extension::get_thread_count());
  }
};

DType dtype_of(const aten::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case aten::ScalarType::Half:
      return kFloat16;
    case aten::ScalarType::BFloat16:
      return kBFloat16;
    default:
      return kFloat32;  // The kernel's keys admit no other type.
  }
}

Tensor view_of(const aten::Tensor& tensor) {
  return Tensor(tensor.mutable_data_ptr(), dtype_of(tensor),
                {tensor.size(0), tensor.size(1), tensor.size(2), tensor.size(3)});
}

// A cache is a pool with one block for each sequence.
Tensor pool_of(const aten::Tensor& cache, int64_t batch, int64_t tokens) {
  Tensor pool = view_of(cache);
  pool.shape[0] = batch;
  pool.shape[1] = tokens;
  return pool;
}

void store(const aten::Tensor& rows, const aten::Tensor& cache, int64_t start_pos) {
  if (rows.numel() == 0) return;
  const int64_t token_bytes = rows.size(2) * rows.size(3) * rows.element_size();
  const int64_t sequence_bytes = rows.size(1) * token_bytes;
  const auto* from = static_cast<const std::byte*>(rows.const_data_ptr());
  auto* to = static_cast<std::byte*>(cache.mutable_data_ptr());
  for (int64_t sequence = 0; sequence < rows.size(0); ++sequence) {
    const int64_t slot = sequence * cache.size(1) + start_pos;
    std::memmove(to + slot * token_bytes, from + sequence * sequence_bytes, sequence_bytes);
  }
}

// Counts the tokens up to the last that any query sees. A mask is as wide as the cache, so this
// keeps the cost from depending on the part that is not yet filled.
int64_t tokens_in_use(const aten::Tensor& mask) {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  const int64_t width = mask.size(1);
  int64_t used = 0;
  for (int64_t query = mask.size(0) - 1; query >= 0; --query) {
    const float* row = mask.const_data_ptr<float>() + query * width;
    int64_t end = width;
    while (end > used && row[end - 1] == kHidden) --end;
    used = end;
  }
  return used;
}

Tensor view_of_mask(const aten::Tensor& mask, int64_t tokens) {
  Tensor view(mask.mutable_data_ptr(), kFloat32, {1, 1, mask.size(0), mask.size(1)});
  view.shape[3] = tokens;
  return view;
}

}  // namespace

void attend(const Call& call) {
  if (call.new_keys) {
    store(*call.new_keys, *call.key_cache, call.start_pos);
    store(*call.new_values, *call.value_cache, call.start_pos);
  }
  if (call.out->numel() == 0) return;

  const int64_t tokens = call.mask ? tokens_in_use(*call.mask) : call.tokens;
  if (tokens == 0) {
    // A query that sees nothing gives zeros, as it does in kvx's kernels.
    std::memset(call.out->mutable_data_ptr(), 0, call.out->nbytes());
    return;
  }

  const int64_t batch = call.query->size(0);
  std::vector<int64_t> blocks(batch);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::vector<int64_t> lengths(batch, tokens);

  const Tensor out = view_of(*call.out);
  const Tensor mask = call.mask ? view_of_mask(*call.mask, tokens) : Tensor();
  AttendOptions options;
  options.causal = call.causal;
  options.scale = call.scale;
  options.mask = call.mask ? &mask : nullptr;
  options.out = &out;

  ExecuTorchThreads threads;
  const ScopedThreadHost lent(&threads);
  ops::paged_attention(
      view_of(*call.query), pool_of(*call.key_cache, batch, tokens),
      pool_of(*call.value_cache, batch, tokens), Tensor(blocks.data(), kInt64, {batch, 1}),
      Tensor(lengths.data(), kInt64, {batch}), options, {.precision = Precision::kFast});
}

}  // namespace kvx::executorch_host
