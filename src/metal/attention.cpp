#include "metal/attention.h"

#include <algorithm>

#include "backend/limits.h"

namespace kvx::metal {
namespace {

// A sequence is split until it has this many threadgroups, enough for the largest Apple GPU, but
// no part is so short that merging it would cost much. Only the sequence itself decides, so its
// result does not depend on the rest of the batch.
constexpr int64_t kThreadgroups = 512;
constexpr int64_t kLeastPartTokens = 256;
constexpr int64_t kMostParts = 128;
// A wave is one command buffer, and the system ends those that keep the GPU for seconds.
constexpr double kWaveProducts = 1e11;
constexpr int64_t kWaveBytes = 16 << 20;

int64_t query_bytes(const AttendJob& job, int rows) {
  return job.keys.heads * rows * round_up(job.keys.dim, 32) * sizeof(float);
}

int64_t partial_bytes(const AttendJob& job, int rows) {
  return job.keys.heads * rows * (round_up(job.values.dim, 32) + kPartialTail) * sizeof(float);
}

// The rows in each of a segment's units.
int unit_rows(const AttendJob& job, const Segment& segment) {
  const int64_t rows = job.rows(segment);
  if (rows > 8) return kPrefillRows;
  // A lane of the decode kernel holds up to 64 sums, and its threadgroup up to 24 KB of rows.
  const int64_t most = std::min(16 / ceil_div(job.values.dim, 128),
                                6144 / (round_up(job.keys.dim, 32) + round_up(job.values.dim, 32)));
  return static_cast<int>(rows ? ceil_div(rows, ceil_div(rows, most)) : 0);
}

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace

void AttentionRunner::prepare(const AttendJob& job) {
  units_.clear();
  tasks_.clear();
  waves_.clear();
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, int{kPrefillRows}}) {
    for (int32_t index = 0; index < std::ssize(job.segments); ++index) {
      if (unit_rows(job, job.segments[index]) == rows) add_segment(job, index, rows);
    }
  }
  int64_t bytes = 0;
  for (const Wave& wave : waves_) {
    bytes = std::max(bytes, wave.units * query_bytes(job, wave.rows) +
                                std::max(wave.tasks, 1) * partial_bytes(job, wave.rows));
  }
  if (bytes <= scratch_bytes_) return;
  bytes = std::max(bytes, std::min(2 * scratch_bytes_, kWaveBytes));
  scratch_ = make_buffer(bytes);
  scratch_bytes_ = bytes;
}

void AttentionRunner::add_segment(const AttendJob& job, int32_t index, int rows) {
  const Segment& segment = job.segments[index];
  const HostVisibility visibility(job, segment);
  const int64_t heads_per_kv_head = job.heads_per_kv_head();
  const int64_t all_rows = job.rows(segment);
  const int64_t parts = ceil_div(kThreadgroups, ceil_div(all_rows, rows) * job.keys.heads);
  for (int64_t row = 0; row < all_rows; row += rows) {
    Unit unit{.segment = index,
              .first_head = job.first_head(segment),
              .first_query = narrow(row / heads_per_kv_head),
              .first_member = narrow(row % heads_per_kv_head + job.first_row(segment)),
              .rows = narrow(std::min<int64_t>(rows, all_rows - row))};
    const int32_t last_query = narrow((row + unit.rows - 1) / heads_per_kv_head);
    unit.reach = visibility.reach(unit.first_query, last_query);
    add_unit(job, rows, job.heads(segment), unit, std::min(parts, kMostParts));
  }
}

void AttentionRunner::add_unit(const AttendJob& job, int rows, int heads, Unit unit,
                               int64_t parts) {
  const int64_t visible = unit.reach.visible;
  const int64_t part_tokens =
      std::max(kLeastPartTokens, round_up(ceil_div(visible, parts), kSimdGroups * kSimdWidth));
  unit.tasks = narrow(ceil_div(visible, part_tokens));
  const auto has_room = [&](const Wave& wave) {
    return wave.rows == rows && wave.heads == heads && wave.products < kWaveProducts &&
           (wave.units + 1) * query_bytes(job, rows) +
                   (wave.tasks + unit.tasks) * partial_bytes(job, rows) <=
               kWaveBytes;
  };
  if (waves_.empty() || !has_room(waves_.back())) {
    waves_.push_back(
        {rows, heads, attention_kernels(job.keys, job.values, rows), units_.size(), tasks_.size()});
  }
  Wave& wave = waves_.back();
  unit.first_task = wave.tasks;
  for (int64_t begin = 0; begin < visible; begin += part_tokens) {
    const int64_t end = std::min(begin + part_tokens, visible);
    tasks_.push_back({wave.units, narrow(begin), narrow(end)});
  }
  units_.push_back(unit);
  wave.units += 1;
  wave.tasks += unit.tasks;
  wave.products += 1.0 * visible * rows * heads * (job.keys.dim + job.values.dim);
}

void AttentionRunner::run(const AttendJob& job, Stream& stream) {
  if (waves_.empty()) return;
  tables_.pack(job.segments, job.keys.block_size);
  const Binding segments = stream.upload(tables_.segments());
  const Binding blocks = stream.upload(tables_.blocks());
  const Binding positions = stream.upload(tables_.positions());

  const StoredOperand keys = stream.stored(job.keys);
  const StoredOperand values = stream.stored(job.values);
  const Operand q = stream.input(job.q);
  const Operand mask = stream.input(job.mask);
  const Operand sink_logits = stream.input(job.sink_logits);
  const Operand prior_out = stream.input(job.prior_out);
  const Operand prior_lse = stream.input(job.prior_lse);
  const Operand out = stream.output(job.out);
  const Operand lse = stream.output(job.lse);
  const AttendArguments arguments{.keys = keys.argument,
                                  .values = values.argument,
                                  .q = q.argument,
                                  .out = out.argument,
                                  .lse = lse.argument,
                                  .mask = mask.argument,
                                  .sink_logits = sink_logits.argument,
                                  .prior_out = prior_out.argument,
                                  .prior_lse = prior_lse.argument,
                                  .kv_heads = job.keys.heads,
                                  .heads_per_kv_head = job.heads_per_kv_head(),
                                  .block_size = narrow(job.keys.block_size),
                                  .block_shift = block_shift_of(job.keys.block_size),
                                  .rule = job.rule};

  double unsubmitted = 0;
  for (const Wave& wave : waves_) {
    const Binding buffers[] = {
        stream.upload(std::span<const Unit>(units_).subspan(wave.first_unit, wave.units)),
        stream.upload(std::span<const Task>(tasks_).subspan(wave.first_task, wave.tasks)),
        {scratch_.get(), 0},
        {scratch_.get(), wave.units * query_bytes(job, wave.rows)},
        blocks,
        positions,
        keys.codes,
        values.codes,
        keys.scales,
        values.scales,
        q.binding,
        mask.binding,
        sink_logits.binding,
        out.binding,
        lse.binding,
        prior_out.binding,
        prior_lse.binding,
        segments};
    const std::array<int64_t, 3> each_row{wave.units, wave.heads, wave.rows};
    const int64_t slices = wave.rows == kPrefillRows ? ceil_div(job.values.dim, kValueSlice) : 1;
    stream.launch(wave.kernels.load_queries, arguments, buffers, each_row, kSimdWidth);
    if (wave.tasks > 0) {
      stream.launch(wave.kernels.attend, arguments, buffers, {wave.tasks, wave.heads, slices},
                    kSimdGroups * kSimdWidth);
    }
    stream.launch(wave.kernels.finish, arguments, buffers, each_row, kSimdWidth);
    unsubmitted += wave.products;
    if (unsubmitted < kWaveProducts / 8) continue;
    stream.submit();
    unsubmitted = 0;
  }
}

}  // namespace kvx::metal
