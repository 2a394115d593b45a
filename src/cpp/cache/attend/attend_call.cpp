#include "cache/attend/attend_call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/devices.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "cache/attend/tensor_options.h"
#include "formats/table.h"

namespace kvx::core {

Attention result_shapes(const Tensor& q, int value_dim) {
  Attention shapes{q, q};
  shapes.out.shape[q.ndim - 1] = value_dim;
  shapes.lse->dtype = kFloat32;
  --shapes.lse->ndim;
  return shapes;
}

AttendCall::AttendCall(const Checks& checks, const Tensor& q, const AttendOptions& options,
                       std::span<Segment> segments, int key_dim, bool is_batch)
    : checks_(checks),
      operation_(checks.operation),
      q_(&q),
      options_(options),
      segments_(segments),
      is_batch_(is_batch) {
  for (const Segment& segment : segments) {
    const int64_t length = segment.end + segment.gap;
    longest_ = std::max(longest_, length);
    if (options.causal && length > 0 && segment.count > length) {
      fail(operation_, ": q has ", segment.count, " tokens but the layer holds only ", length,
           is_batch ? text(" in sequence ", segment.batch) : "",
           ". Causal queries are the last tokens: store them first, or pass causal=False.");
    }
    job_.rule.mask_queries = std::max(job_.rule.mask_queries, static_cast<int32_t>(segment.count));
  }
  job_.segments = segments;
  job_.query_heads = static_cast<int>(q.shape[q.ndim - 2]);

  set_rule(key_dim);
  set_inputs();
}

// An option that only changes which tokens a query sees, or their scores, is checked and set here.
void AttendCall::set_rule(int key_dim) {
  const double scale = options_.scale.value_or(1 / std::sqrt(key_dim));
  if (!(std::abs(scale) <= std::numeric_limits<float>::max())) {
    fail(operation_, ": scale is ", scale, " but must be a finite float32 number.");
  }
  if (options_.softcap && !(*options_.softcap >= 1e-30 && *options_.softcap <= 1e30)) {
    fail(operation_, ": softcap is ", *options_.softcap,
         " but must be a positive number from 1e-30 to 1e30. Leave it out for no cap.");
  }
  job_.rule.causal = options_.causal;
  job_.rule.scale = static_cast<float>(scale);
  job_.rule.softcap = static_cast<float>(options_.softcap.value_or(0));
  if (options_.alibi) set_alibi(*options_.alibi);
}

void AttendCall::set_alibi(double greatest_bias) {
  if (!(greatest_bias > 0 && greatest_bias <= 64)) {
    fail(operation_, ": alibi is ", greatest_bias,
         " but must be above 0 and at most 64. Most models use 8. Leave it out for no ALiBi.");
  }
  const auto heads = std::bit_floor<uint32_t>(std::max(job_.query_heads, 1));
  job_.rule.alibi_heads = static_cast<int32_t>(heads);
  job_.rule.alibi_step = static_cast<float>(greatest_bias / heads);
}

void AttendCall::set_inputs() {
  job_.q = as_rows(*q_);
  if (options_.mask) set_mask(*options_.mask);
  if (options_.sink_logits) set_sink_logits(*options_.sink_logits);
}

void AttendCall::set_sink_logits(const Tensor& logits) {
  checks_.numbers("sink_logits", logits);
  if (logits.ndim != 1 || logits.shape[0] != job_.query_heads) {
    fail(operation_, ": sink_logits has shape ", shape_text(logits), " but must be (",
         job_.query_heads, ",): one for each query head.");
  }
  job_.sink_logits = as_head_numbers(logits);
}

void AttendCall::set_mask(const Tensor& mask) {
  checks_.reachable("mask", mask);
  if (mask.dtype != kBool && mask.dtype != kFloat64 && !plain_format(mask.dtype)) {
    fail<TypeError>(operation_, ": mask is ", mask.dtype.name(),
                    " but must be bool (True = visible) or hold floats to add. Cast it first.");
  }
  const Axis batch = axis_from_end(mask, 4);
  const Axis head = axis_from_end(mask, 3);
  const Axis query = axis_from_end(mask, 2);
  const Axis token = axis_from_end(mask, 1);
  const auto fits = [](Axis axis, int64_t size) { return axis.size == 1 || axis.size == size; };
  const bool has_axes = is_batch_ ? mask.ndim == 4 : mask.ndim == 2 || mask.ndim == 3;
  if (!has_axes || !fits(batch, std::ssize(segments_)) || !fits(head, job_.query_heads) ||
      !fits(query, job_.rule.mask_queries) || token.size > longest_) {
    const std::string last_axes = text(job_.rule.mask_queries, ", at most ", longest_, ")");
    const std::string first_axes =
        is_batch_ ? text("(batch, heads, queries, tokens) = (", segments_.size(), ", ")
                  : text("(queries, tokens) = (", last_axes, " or (heads, queries, tokens) = (");
    fail(operation_, ": mask has shape ", shape_text(mask), " but must be ", first_axes,
         job_.query_heads, ", ", last_axes, ". Any axis but the last may also be 1.");
  }
  job_.mask = as_rows(mask, batch, query, head, token);
  job_.rule.mask_tokens = static_cast<int32_t>(token.size);
}

// Fills `positions` with each segment's own, in order, and points the segments at them.
void AttendCall::read_positions(std::vector<int64_t>& positions) {
  const Tensor& given = *options_.positions;
  const bool is_packed = is_batch_ && q_->ndim == 3;
  const Axis batch = axis_from_end(given, 2);
  const Axis newest = axis_from_end(given, 1);
  if (given.ndim < 1 || given.ndim > q_->ndim - 2 ||
      (batch.size != 1 && batch.size != std::ssize(segments_)) ||
      (is_packed && newest.size != q_->shape[0])) {
    std::string wanted = "(newest tokens,).";
    if (is_batch_) wanted = text("(", segments_.size(), ", newest tokens) or (newest tokens,).");
    if (is_packed) wanted = text("(", q_->shape[0], ",), as the queries are packed.");
    fail(operation_, ": positions has shape ", shape_text(given), " but must be ", wanted);
  }
  const auto count_of = [&](const Segment& segment) {
    return is_packed ? segment.count : newest.size;
  };
  int64_t total = 0;
  for (const Segment& segment : segments_) {
    const int64_t count = count_of(segment);
    const int64_t length = segment.end + segment.gap;
    if (count < segment.count || count > std::max(length, segment.count)) {
      fail(operation_, ": positions has ", count, " entries but must have from ", segment.count,
           ", one for each query, to ", length, ", one for each token.");
    }
    total += count;
  }
  positions.clear();
  positions.reserve(total);  // so that the segments' spans stay valid
  for (Segment& segment : segments_) {
    Tensor row = given;
    row.ndim = 1;
    row.shape[0] = count_of(segment);
    row.strides[0] = given.strides[given.ndim - 1];
    row.byte_offset += segment.batch * batch.stride + segment.first * newest.stride;
    checks_.append_integers("positions", row, positions);
    segment.positions = std::span(positions).last(row.shape[0]);
  }
}

int64_t AttendCall::checked_position(int64_t position) const {
  if (position >= 0 && position <= INT64_MAX / 2) return position;
  fail(operation_, ": positions holds ", position, " but must be from 0 to 2**62.");
}

void AttendCall::check_window() const {
  if (!options_.positions && job_.rule.mask_tokens > 1 && job_.rule.mask_tokens < longest_) {
    fail(operation_, ": the mask covers only the newest ", job_.rule.mask_tokens,
         " tokens, as a draft tree's does, and the layer has a window. Pass their positions=.");
  }
  for (const Segment& segment : segments_) {
    const int64_t length = segment.end + segment.gap;
    const int64_t gap_end = segment.gap ? segment.gap_begin + segment.gap : 0;
    const int64_t first_held = std::max(segment.first_held, gap_end);
    if (first_held == 0 || segment.count == 0) continue;
    if (length - std::ssize(segment.positions) < first_held) {
      fail(operation_, ": positions has ", segment.positions.size(),
           " entries, but the window holds only the newest ", length - first_held,
           " tokens. Give the positions of the draft tokens alone.");
    }
    const int64_t first_query = segment.positions.empty()
                                    ? length - segment.count
                                    : std::ranges::min(segment.positions.last(segment.count));
    if (first_query - job_.rule.window + 1 < first_held) {
      fail(operation_, ": a query at ", first_query,
           " needs tokens that the window has freed; those from ", first_held,
           " on are held. Pass only the newest tokens' queries, or raise max_rollback.");
    }
  }
}

void AttendCall::set_results(int value_dim) {
  const Attention wanted = result_shapes(*q_, value_dim);
  results_.out = options_.out ? checked_out(wanted.out) : allocate_like(wanted.out);
  if (options_.lse) {
    results_.lse = checked_lse(*wanted.lse);
    copy_inputs_within(*options_.lse);
  } else if (options_.return_lse) {
    results_.lse = allocate_like(*wanted.lse);
  }
  if (options_.out) copy_inputs_within(*options_.out);
  job_.out = as_rows(results_.out);
  if (results_.lse) job_.lse = as_head_numbers(*results_.lse);
}

void AttendCall::require_lse() {
  if (results_.lse) return;
  temporaries_.push_front(allocate_like(*result_shapes(results_.out, 0).lse));
  job_.lse = as_head_numbers(temporaries_.front());
}

Tensor AttendCall::checked_out(const Tensor& wanted) const {
  checks_.floats("out", *options_.out);
  checks_.same_shape("out", *options_.out, wanted);
  checks_.writable("out", *options_.out);
  return *options_.out;
}

Tensor AttendCall::checked_lse(const Tensor& wanted) const {
  const Tensor& lse = *options_.lse;
  checks_.reachable("lse", lse);
  if (lse.dtype != kFloat32) {
    fail<TypeError>(operation_, ": lse is ", lse.dtype.name(), " but must be float32.");
  }
  checks_.same_shape("lse", lse, wanted);
  checks_.writable("lse", lse);
  if (may_overlap(lse, results_.out)) {
    fail(operation_, ": lse overlaps out. Give it memory of its own.");
  }
  return lse;
}

// Kernels write some rows before they have read others, so an input that overlaps a result is
// replaced by a copy.
void AttendCall::copy_inputs_within(const Tensor& result) {
  const auto copy_if_within = [&](const Tensor*& input) {
    if (!input || !may_overlap(*input, result)) return;
    temporaries_.push_front(copy_to(*input, input->device));
    input = &temporaries_.front();
    set_inputs();
  };
  copy_if_within(q_);
  for (const TensorOption& option : kTensorOptions) {
    if (option.role == TensorRole::kInput) copy_if_within(options_.*option.member);
  }
}

}  // namespace kvx::core
