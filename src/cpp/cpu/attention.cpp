#include "cpu/attention.h"

#include <algorithm>
#include <new>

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
std::span<const int32_t> plain_blocks(const AttendJob& job, const Segment& segment) {
  int64_t tokens = segment.end - std::max<int64_t>(segment.count, job.rule.mask_tokens);
  if (job.rule.exact == ExactPart::kExcept) tokens = std::min(tokens, segment.exact_from);
  if (segment.count == 0 || tokens < kLeastSharedTokens) return {};
  return {segment.blocks, static_cast<size_t>(tokens / job.keys.block_size)};
}

int64_t common_blocks(const AttendJob& job, const Segment& a, const Segment& b) {
  if (a.exact_head != b.exact_head) return 0;
  const std::span own = plain_blocks(job, a);
  const int64_t blocks = std::ranges::mismatch(own, plain_blocks(job, b)).in1 - own.begin();
  return blocks * job.keys.block_size < kLeastSharedTokens ? 0 : blocks;
}

}  // namespace

void AttentionRunner::run(const Kernels& kernels, const AttendJob& job) noexcept {
  try {
    if (find_prefixes(job)) {
      AttendJob first = job, second = job;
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
  const auto is_partial = [](const Segment& own) { return own.chosen || own.query_heads; };
  if (job.segments.size() < 2 || job.rule.window || job.rule.exact == ExactPart::kOnly ||
      result_rows(job) * job.values.dim > kMostResultFloats ||
      std::ranges::any_of(job.segments, is_partial)) {
    return false;
  }
  order_.clear();
  for (const Segment& segment : job.segments) order_.push_back(&segment);
  std::ranges::sort(order_, [&](const Segment* a, const Segment* b) {
    const std::span own = plain_blocks(job, *a), other = plain_blocks(job, *b);
    const auto [here, there] = std::ranges::mismatch(own, other);
    if (here != own.end() && there != other.end()) return *here < *there;
    return own.size() != other.size() ? own.size() < other.size() : a < b;
  });

  prefixes_.clear();
  rests_.clear();
  places_.clear();
  for (size_t begin = 0, end; begin < order_.size(); begin = end) {
    // A group takes the next sequence for as long as that saves more reading.
    int64_t blocks = 0;
    for (end = begin + 1; end < order_.size(); ++end) {
      const int64_t others = end - begin, next = common_blocks(job, *order_[end - 1], *order_[end]);
      const int64_t fewer = others == 1 ? next : std::min(blocks, next);
      const int64_t rival =
          end + 1 < order_.size() ? common_blocks(job, *order_[end], *order_[end + 1]) : 0;
      if (fewer * others <= blocks * (others - 1) || rival > 2 * fewer) break;
      blocks = fewer;
    }
    add_group(job, std::span(order_).subspan(begin, end - begin), blocks);
  }
  return prefixes_.size() < rests_.size();
}

// A group of one shares no blocks. Its first pass only hands on the job's own prior results.
void AttentionRunner::add_group(const AttendJob& job, std::span<const Segment* const> members,
                                int64_t blocks) {
  const int64_t tokens = blocks * job.keys.block_size, first = std::ssize(places_);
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
                       .exact_from = members[0]->exact_from});
}

void AttentionRunner::make_jobs(const AttendJob& job, AttendJob& first, AttendJob& second) {
  const int64_t rows = result_rows(job);
  results_.reserve(rows * (job.values.dim + 1));
  const auto shaped_as_out = [&](float* data, int64_t dim) {
    const int64_t head = dim * sizeof(float), token = job.query_heads * head;
    return TensorRows{
        data,  0,    kFloat32,     job.out.sizes[0] > 1 ? job.out.sizes[1] * token : 0,
        token, head, sizeof(float)};
  };
  first.segments = prefixes_;
  first.places = places_.data();
  first.rule.causal = false;
  first.mask = first.sink_logits = {};
  first.rule.mask_tokens = 0;
  second.segments = rests_;
  second.prior_out = first.out = shaped_as_out(results_.data(), job.values.dim);
  second.prior_lse = first.lse = shaped_as_out(results_.data() + rows * job.values.dim, 1);
}

}  // namespace kvx::cpu
