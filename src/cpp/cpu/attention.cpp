#include "cpu/attention.h"

#include <algorithm>
#include <new>

#include "backend/packing.h"

namespace kvx::cpu {
namespace {

// Below this, a second pass costs more than it saves.
constexpr int64_t kLeastSharedTokens = 256;
// A larger job is mostly prefill, which is bound by arithmetic.
constexpr int64_t kMostResultFloats = 1 << 22;

int64_t result_rows(const AttendJob& job) {
  return job.out.sizes[0] * job.out.sizes[1] * job.query_heads;
}

// The leading blocks that all of a segment's queries see alike.
std::span<const int32_t> sharable_blocks(const AttendJob& job, const Segment& segment) {
  const int64_t tokens = HostVisibility(job, segment).common_tokens();
  if (segment.count == 0 || tokens < kLeastSharedTokens) return {};
  return {segment.blocks, static_cast<size_t>(tokens / job.keys.block_size)};
}

// How many leading blocks two segments can attend to together, or 0 if that would not pay.
int64_t common_blocks(const AttendJob& job, const Segment& a, const Segment& b) {
  if (a.exact_head != b.exact_head) return 0;
  const std::span table = sharable_blocks(job, a);
  const int64_t blocks = std::ranges::mismatch(table, sharable_blocks(job, b)).in1 - table.begin();
  return blocks * job.keys.block_size < kLeastSharedTokens ? 0 : blocks;
}

}  // namespace

void AttentionRunner::run(const Kernels& kernels, const AttendJob& job) noexcept {
  try {
    if (find_prefixes(job)) {
      AttendJob first = job;
      AttendJob second = job;
      make_jobs(job, first, second);
      first_.prepare(kernels, first);
      second_.prepare(kernels, second);
      first_.run(kernels, first);
      return second_.run(kernels, second);
    }
  } catch (const std::bad_alloc&) {
    // Only the speed is lost.
  }
  whole_.run(kernels, job);
}

bool AttentionRunner::find_prefixes(const AttendJob& job) {
  const auto is_partial = [](const Segment& segment) {
    return segment.chosen || segment.query_heads;
  };
  if (job.segments.size() < 2 || !treats_old_tokens_alike(job.rule) ||
      result_rows(job) * job.values.dim > kMostResultFloats ||
      std::ranges::any_of(job.segments, is_partial)) {
    return false;
  }
  order_.clear();
  for (const Segment& segment : job.segments) order_.push_back(&segment);
  std::ranges::sort(order_, [&](const Segment* a, const Segment* b) {
    const std::span a_blocks = sharable_blocks(job, *a);
    const std::span b_blocks = sharable_blocks(job, *b);
    const auto [in_a, in_b] = std::ranges::mismatch(a_blocks, b_blocks);
    if (in_a != a_blocks.end() && in_b != b_blocks.end()) return *in_a < *in_b;
    if (a_blocks.size() != b_blocks.size()) return a_blocks.size() < b_blocks.size();
    return a < b;
  });

  prefixes_.clear();
  rests_.clear();
  places_.clear();
  const auto shared_with_next = [&](size_t i) {
    return i + 1 < order_.size() ? common_blocks(job, *order_[i], *order_[i + 1]) : 0;
  };
  for (size_t begin = 0; begin < order_.size();) {
    // A prefix takes in the next sequence for as long as that saves more reading.
    int64_t blocks = 0;
    size_t end = begin + 1;
    for (; end < order_.size(); ++end) {
      const int64_t members = end - begin;
      int64_t shortened = shared_with_next(end - 1);
      if (members > 1) shortened = std::min(shortened, blocks);
      const bool saves_more = shortened * members > blocks * (members - 1);
      const bool has_better_partner = shared_with_next(end) > 2 * shortened;
      if (!saves_more || has_better_partner) break;
      blocks = shortened;
    }
    add_prefix(job, std::span(order_).subspan(begin, end - begin), blocks);
    begin = end;
  }
  return prefixes_.size() < rests_.size();
}

// A lone member shares no blocks. Its first pass only hands on the job's prior results.
void AttentionRunner::add_prefix(const AttendJob& job, std::span<const Segment* const> members,
                                 int64_t blocks) {
  const int64_t tokens = blocks * job.keys.block_size;
  const int64_t first = std::ssize(places_);
  for (const Segment* member : members) {
    for (int64_t query = 0; query < member->count; ++query) {
      places_.push_back({member->batch, member->first + query});
    }
    Segment& rest = rests_.emplace_back(*member);
    rest.blocks += blocks;
    rest.end -= tokens;
    rest.gap_begin = 0;
    rest.gap = tokens;
  }
  prefixes_.push_back({.blocks = members[0]->blocks,
                       .end = tokens,
                       .count = std::ssize(places_) - first,
                       .batch = 0,
                       .first = first,
                       .exact_head = members[0]->exact_head,
                       .exact_from = members[0]->exact_from,
                       .frame = members[0]->frame});
}

void AttentionRunner::make_jobs(const AttendJob& job, AttendJob& first, AttendJob& second) {
  const int64_t rows = result_rows(job);
  results_.reserve(rows * (job.values.dim + 1));
  const auto shaped_as_out = [&](float* data, int64_t dim) {
    const int64_t head_stride = dim * sizeof(float);
    const int64_t token_stride = job.query_heads * head_stride;
    return TensorRows{.data = data,
                      .dtype = kFloat32,
                      .batch_stride = job.out.sizes[0] > 1 ? job.out.sizes[1] * token_stride : 0,
                      .token_stride = token_stride,
                      .head_stride = head_stride,
                      .dim_stride = sizeof(float)};
  };
  first.segments = prefixes_;
  first.places = places_.data();
  first.rule.causal = false;
  first.rule.mask_tokens = 0;
  first.mask = {};
  first.sink_logits = {};
  first.out = shaped_as_out(results_.data(), job.values.dim);
  first.lse = shaped_as_out(results_.data() + rows * job.values.dim, 1);
  second.segments = rests_;
  second.prior_out = first.out;
  second.prior_lse = first.lse;
}

}  // namespace kvx::cpu
