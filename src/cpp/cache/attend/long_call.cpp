#include "cache/attend/long_call.h"

#include <algorithm>

#include "base/host_tensor.h"
#include "base/interruption.h"
#include "base/threads.h"
#include "cache/attend/tensor_options.h"

namespace kvx::core {
namespace {

// One core takes some hundredths of a second for this much work.
constexpr double kLongWork = 1 << 29;
// More threads may not be faster, as they can outnumber the free cores.
constexpr int kMostCountedThreads = 4;

bool overlaps_an_input(const Tensor& result, const Tensor& q, const AttendOptions& options) {
  const auto is_overlapped = [&](const TensorOption& option) {
    const Tensor* const input = options.*option.member;
    return option.role != TensorRole::kResult && input && may_overlap(result, *input);
  };
  return may_overlap(result, q) || std::ranges::any_of(kTensorOptions, is_overlapped);
}

}  // namespace

double attention_work(int64_t queries, int64_t tokens, int query_heads, int kv_heads, int dims) {
  // Reading a token costs as much as using it for a few rows, and a softmax as a few channels.
  constexpr int kReadingRows = 2;
  constexpr int kSoftmaxDims = 32;
  if (queries == 0) return 0;
  const double rows = 1.0 * queries * query_heads + kReadingRows * kv_heads;
  return rows * tokens * (dims + kSoftmaxDims);
}

double store_work(int64_t values) {
  constexpr double kWorkPerValue = 32;  // to fault its page in and to quantize it
  return kWorkPerValue * values;
}

bool should_be_stoppable(const Device& device, double work) {
  if (work < kLongWork || !thread_interruption() || !device.can_stop_kernels()) return false;
  return work >= kLongWork * std::min(available_threads(), kMostCountedThreads);
}

ResultBackup::ResultBackup(const Tensor& q, const AttendOptions& options) {
  for (const Tensor* result : {options.out, options.lse}) {
    if (!result || !overlaps_an_input(*result, q, options)) continue;
    results_and_copies_.emplace_back(*result, clone_host(*result));
  }
}

ResultBackup::~ResultBackup() {
  for (const auto& [result, copy] : results_and_copies_) copy_host(result, copy);
}

}  // namespace kvx::core
