#include "cache/attend/shift_step.h"

#include <algorithm>
#include <cmath>

#include "backend/tensor_rows.h"
#include "base/arithmetic.h"

namespace kvx::core {
namespace {

constexpr int64_t kAlignedFloats = 64;

int64_t index_of_query(const Segment& segment, int64_t query) {
  if (!segment.positions.empty()) return segment.positions.last(segment.count)[query];
  return segment.end + segment.gap - segment.count + query;
}

}  // namespace

bool ShiftStep::begin(Sequences members, const LayerLayout& layer, const AttendJob& job) {
  if (!layer.shift) return false;
  rope_ = &layout_.ropes[*layer.shift];
  if (rope_->frequencies.empty()) return false;
  const int64_t sinks = job.rule.sink_tokens;
  const int64_t batch = job.q.sizes[0];
  const int64_t tokens = job.q.sizes[1];
  distances_.assign(batch * tokens, 0);
  for (const Segment& segment : job.segments) {
    const PositionMap& positions = members[segment.batch]->contents().history.positions();
    const int64_t last_sink = positions.position_of(sinks - 1);
    const int64_t first = (batch > 1 ? segment.batch * tokens : 0) + segment.first;
    for (int64_t query = 0; query < segment.count; ++query) {
      const int64_t index = index_of_query(segment, query);
      if (index < sinks) continue;
      const int64_t wanted = last_sink + std::min<int64_t>(index - sinks + 1, job.rule.window);
      distances_[first + query] = positions.position_of(index) - wanted;
    }
  }
  return std::ranges::any_of(distances_, [](int64_t distance) { return distance != 0; });
}

// The angles are doubles, as a float would be a tenth of a radian off past a million positions.
void ShiftStep::make_turns() {
  if (turned_rope_ == rope_ && turned_distances_ == distances_) return;
  turned_rope_ = nullptr;
  turned_distances_ = distances_;
  turns_.resize(2 * distances_.size() * rope_->frequencies.size());
  float* turn = turns_.data();
  for (const int64_t distance : distances_) {
    for (const double frequency : rope_->frequencies) {
      const double angle = -frequency * static_cast<double>(distance);
      *turn++ = static_cast<float>(std::cos(angle));
      *turn++ = static_cast<float>(std::sin(angle));
    }
  }
  turned_rope_ = rope_;
}

ShiftStep::Parts ShiftStep::split(const AttendJob& job) {
  make_turns();
  const auto [batch, tokens, heads, key_dim] = job.q.sizes;
  const int64_t value_dim = job.values.dim;
  const int64_t rows = round_up(batch * tokens * heads, kAlignedFloats);
  const int64_t floats = rows * (key_dim + 2 * value_dim + 3);
  const Tensor& scratch = scratch_.reserve(device_, floats);
  int64_t taken = 0;
  const auto take = [&](int64_t dim) {
    Tensor part = scratch;
    part.ndim = 4;
    std::copy_n(job.q.sizes.begin(), 3, part.shape.begin());
    part.shape[3] = dim;
    part.set_row_major_strides();
    part.byte_offset += taken * sizeof(float);
    taken += rows * dim;
    return as_rows(part);
  };

  const RopePairs pairs{static_cast<int32_t>(rope_->frequencies.size()), rope_->interleaved};
  Parts parts{.window = job, .turn = {job.q, take(key_dim), pairs, turns_}, .sinks = job};
  for (AttendJob* part : {&parts.window, &parts.sinks}) {
    part->out = take(value_dim);
    part->lse = take(1);
  }
  parts.window.rule.sinks = SinkPart::kExcept;
  parts.sinks.rule.sinks = SinkPart::kOnly;
  parts.sinks.q = parts.turn.out;
  parts.sinks.sink_logits = {};  // the job over the window counts them
  parts.spare_lse = take(1);
  return parts;
}

void ShiftStep::merge(KVCacheManager& manager, const AttendJob& job, const Parts& parts) {
  const TensorRows outs[] = {parts.window.out, parts.sinks.out};
  const TensorRows lses[] = {parts.window.lse, parts.sinks.lse};
  manager.merge({outs, lses, job.out, job.lse.data ? job.lse : parts.spare_lse, job.values.dim});
}

void ShiftStep::release_memory() noexcept {
  scratch_.release();
  turned_rope_ = nullptr;
  distances_ = std::vector<int64_t>();
  turned_distances_ = std::vector<int64_t>();
  turns_ = std::vector<float>();
}

}  // namespace kvx::core
