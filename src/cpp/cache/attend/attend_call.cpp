#include "cache/attend/attend_call.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "formats/table.h"

namespace kvx::core {

AttendCall::AttendCall(const Checks& checks, const Tensor& q, const AttendOptions& options,
                       std::span<Segment> segments, int key_dim, bool batched)
    : checks_(checks),
      operation_(checks.operation),
      q_(q),
      options_(options),
      segments_(segments),
      batched_(batched) {
  for (const Segment& segment : segments) {
    const int64_t length = segment.end + segment.gap;
    longest_ = std::max(longest_, length);
    if (options.causal && length > 0 && segment.count > length) {
      fail(operation_, ": q has ", segment.count, " tokens but the layer holds only ", length,
           batched ? text(" in sequence ", segment.batch) : "",
           ". Causal queries are the last tokens: store them first, or pass causal=False.");
    }
    if (segment.count > kMaxTokens) {
      fail(operation_, ": q has ", segment.count, " tokens, but the limit is ", kMaxTokens, ".");
    }
    job.rule.mask_queries = std::max(job.rule.mask_queries, static_cast<int32_t>(segment.count));
  }
  job.segments = segments;
  job.query_heads = static_cast<int>(q.shape[q.ndim - 2]);
  job.q = as_rows(q);
  add_numbers(key_dim);
  if (options.mask) add_mask(*options.mask);
  if (options.sink_logits) add_sink_logits(*options.sink_logits);
}

void AttendCall::add_numbers(int key_dim) {
  const double scale = options_.scale.value_or(1 / std::sqrt(key_dim));
  if (!(std::abs(scale) <= std::numeric_limits<float>::max())) {
    fail(operation_, ": scale is ", scale, " but must be a finite float32 number.");
  }
  if (options_.softcap && !(*options_.softcap >= 1e-30 && *options_.softcap <= 1e30)) {
    fail(operation_, ": softcap is ", *options_.softcap,
         " but must be a positive number from 1e-30 to 1e30. Leave it out for no cap.");
  }
  job.rule.causal = options_.causal;
  job.rule.scale = static_cast<float>(scale);
  job.rule.softcap = static_cast<float>(options_.softcap.value_or(0));
}

void AttendCall::add_sink_logits(const Tensor& logits) {
  checks_.numbers("sink_logits", logits);
  if (logits.ndim != 1 || logits.shape[0] != job.query_heads) {
    fail(operation_, ": sink_logits has shape ", shape_text(logits), " but must be (",
         job.query_heads, ",): one for each query head.");
  }
  job.sink_logits = as_head_numbers(logits);
}

void AttendCall::add_mask(const Tensor& mask) {
  checks_.reachable("mask", mask);
  if (mask.dtype != kBool && mask.dtype != kFloat64 && !plain_format(mask.dtype)) {
    fail<TypeError>(operation_, ": mask is ", mask.dtype.name(),
                    " but must be bool (True = visible) or hold floats to add. Cast it first.");
  }
  const Axis batch = axis_from_end(mask, 4), head = axis_from_end(mask, 3);
  const Axis query = axis_from_end(mask, 2), token = axis_from_end(mask, 1);
  const auto fits = [](Axis axis, int64_t size) { return axis.size == 1 || axis.size == size; };
  if (!(batched_ ? mask.ndim == 4 : mask.ndim == 2 || mask.ndim == 3) ||
      !fits(batch, std::ssize(segments_)) || !fits(head, job.query_heads) ||
      !fits(query, job.rule.mask_queries) || token.size > longest_) {
    const std::string last_axes = text(job.rule.mask_queries, ", at most ", longest_, ")");
    fail(operation_, ": mask has shape ", shape_text(mask), " but must be ",
         batched_ ? text("(batch, heads, queries, tokens) = (", segments_.size(), ", ")
                  : text("(queries, tokens) = (", last_axes, " or (heads, queries, tokens) = ("),
         job.query_heads, ", ", last_axes, ". Any axis but the last may also be 1.");
  }
  job.mask = as_rows(mask, batch, query, head, token);
  job.rule.mask_tokens = static_cast<int32_t>(token.size);
}

void AttendCall::place_tokens(std::vector<int64_t>& positions) {
  const Tensor& given = *options_.positions;
  const bool packed = batched_ && q_.ndim == 3;
  const Axis batch = axis_from_end(given, 2), newest = axis_from_end(given, 1);
  if (given.ndim < 1 || given.ndim > q_.ndim - 2 ||
      (batch.size != 1 && batch.size != std::ssize(segments_)) ||
      (packed && newest.size != q_.shape[0])) {
    fail(operation_, ": positions has shape ", shape_text(given), " but must be ",
         packed     ? text("(", q_.shape[0], ",), as the queries are packed.")
         : batched_ ? text("(", segments_.size(), ", newest tokens) or (newest tokens,).")
                    : "(newest tokens,).");
  }
  for (const Segment& segment : segments_) {
    const int64_t count = packed ? segment.count : newest.size, length = segment.end + segment.gap;
    if (count < segment.count || count > std::max(length, segment.count)) {
      fail(operation_, ": positions has ", count, " entries but must have from ", segment.count,
           ", one for each query, to ", length, ", one for each token.");
    }
  }
  // Each segment gets its own copy, as each may be shifted differently.
  positions.clear();
  positions.reserve(given.size() * (packed || batch.size > 1 ? 1 : segments_.size()));
  for (Segment& segment : segments_) {
    Tensor own = given;
    own.ndim = 1;
    own.shape[0] = packed ? segment.count : newest.size;
    own.strides[0] = given.strides[given.ndim - 1];
    own.byte_offset += segment.batch * batch.stride + segment.first * newest.stride;
    checks_.append_integers("positions", own, positions);
    segment.positions = std::span(positions).last(own.shape[0]);
  }
}

int64_t AttendCall::checked_position(int64_t position) const {
  if (position >= 0 && position <= INT64_MAX / 2) return position;
  fail(operation_, ": positions holds ", position, " but must be from 0 to 2**62.");
}

void AttendCall::check_window() const {
  if (!options_.positions && job.rule.mask_tokens > 1 && job.rule.mask_tokens < longest_) {
    fail(operation_, ": the mask covers only the newest ", job.rule.mask_tokens,
         " tokens, as a draft tree's does, and the layer has a window. Pass their positions=.");
  }
  for (const Segment& segment : segments_) {
    const int64_t length = segment.end + segment.gap;
    const int64_t held =
        std::max(segment.first_held, segment.gap ? segment.gap_begin + segment.gap : 0);
    if (held == 0 || segment.count == 0) continue;
    const int64_t placed = length - std::ssize(segment.positions);
    const auto asking = segment.positions.last(segment.positions.empty() ? 0 : segment.count);
    const int64_t first = asking.empty() ? length - segment.count : std::ranges::min(asking);
    if (placed < held) {
      fail(operation_, ": positions has ", segment.positions.size(),
           " entries, but the window holds only the newest ", length - held,
           " tokens. Give the positions of the draft tokens alone.");
    }
    if (first - job.rule.window + 1 < held) {
      fail(operation_, ": a query at ", first,
           " needs tokens that the window has freed; those from ", held,
           " on are held. Pass only the newest tokens' queries, or raise max_rollback.");
    }
  }
}

Attention AttendCall::result_shapes(const Tensor& q, int value_dim) {
  Attention shapes{q, q};
  shapes.out.shape[q.ndim - 1] = value_dim;
  shapes.lse->dtype = kFloat32;
  --shapes.lse->ndim;
  return shapes;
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
  if (lse.dtype != kFloat32)
    fail<TypeError>(operation_, ": lse is ", lse.dtype.name(), " but must be float32.");
  checks_.same_shape("lse", lse, wanted);
  checks_.writable("lse", lse);
  if (may_overlap(lse, result_.out))
    fail(operation_, ": lse overlaps out. Give it memory of its own.");
  return lse;
}

// Kernels write some rows before they have read others.
void AttendCall::detach_inputs_from(const Tensor& out) {
  const auto copy_of = [&](const Tensor* input) -> const Tensor* {
    if (!input || !may_overlap(*input, out)) return nullptr;
    const bool stays = !get_device(input->device).shares_host_memory();
    return &copies_.emplace_front(copy_to(*input, stays ? input->device : kHost));
  };
  if (const Tensor* q = copy_of(&q_)) job.q = as_rows(*q);
  if (const Tensor* mask = copy_of(options_.mask)) add_mask(*mask);
  if (const Tensor* logits = copy_of(options_.sink_logits)) add_sink_logits(*logits);
}

}  // namespace kvx::core
