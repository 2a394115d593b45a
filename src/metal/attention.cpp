#include "metal/attention.h"

#include <algorithm>
#include <bit>

#include "backend/limits.h"
#include "backend/visibility.h"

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

int64_t table_entries(const AttendJob& job, const Segment& segment) {
  return ceil_div(segment.end, job.keys.block_size);
}

// With the chosen blocks' numbers.
int64_t uploaded_entries(const AttendJob& job, const Segment& segment) {
  return table_entries(job, segment) * (segment.chosen ? 2 : 1);
}

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

}  // namespace

void AttentionRunner::prepare(const AttendJob& job) {
  units_.clear();
  tasks_.clear();
  waves_.clear();
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, int{kPrefillRows}}) {
    Unit start{};
    for (const Segment& segment : job.segments) {
      if (unit_rows(job, segment) == rows) add_segment(job, segment, rows, start);
      start.first_block += uploaded_entries(job, segment);
      start.first_position += std::ssize(segment.positions);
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

void AttentionRunner::add_segment(const AttendJob& job, const Segment& segment, int rows,
                                  Unit unit) {
  unit.first = segment.first;
  unit.end = narrow(segment.end);
  unit.count = narrow(segment.count);
  unit.batch = narrow(segment.batch);
  unit.gap_begin = narrow(segment.gap_begin);
  unit.gap = narrow(segment.gap);
  unit.positions = narrow(std::ssize(segment.positions));
  unit.exact_head = narrow(segment.exact_head);
  unit.exact_from = narrow(segment.exact_from);
  unit.chosen = segment.chosen ? narrow(table_entries(job, segment)) : 0;
  unit.first_head = job.first_head(segment);
  const Visibility visibility(job, segment);
  const int64_t group = job.heads_per_kv_head(), all_rows = job.rows(segment);
  const int64_t parts = ceil_div(kThreadgroups, ceil_div(all_rows, rows) * job.keys.heads);
  for (int64_t row = 0; row < all_rows; row += rows) {
    unit.first_query = narrow(row / group);
    unit.first_member = narrow(row % group + job.first_row(segment));
    unit.rows = narrow(std::min<int64_t>(rows, all_rows - row));
    const Range queries{unit.first_query, (row + unit.rows - 1) / group + 1};
    const int64_t limit = std::max<int64_t>(visibility.limit(queries.end - 1), 0);
    const int64_t start = std::min(visibility.window_start(queries), limit);
    unit.sinks = narrow(std::min(visibility.leading(), start));
    unit.skipped = narrow(start - unit.sinks);
    unit.visible = narrow(limit - unit.skipped);
    add_unit(job, rows, job.heads(segment), unit, std::min(parts, kMostParts));
  }
}

void AttentionRunner::add_unit(const AttendJob& job, int rows, int heads, Unit unit,
                               int64_t parts) {
  const int64_t part_tokens =
      std::max(kLeastPartTokens, round_up(ceil_div(unit.visible, parts), kSimdGroups * kSimdWidth));
  unit.tasks = narrow(ceil_div(unit.visible, part_tokens));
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
  for (int64_t begin = 0; begin < unit.visible; begin += part_tokens) {
    const int64_t end = std::min<int64_t>(begin + part_tokens, unit.visible);
    tasks_.push_back({wave.units, narrow(begin), narrow(end)});
  }
  units_.push_back(unit);
  wave.units += 1;
  wave.tasks += unit.tasks;
  wave.products += 1.0 * unit.visible * rows * heads * (job.keys.dim + job.values.dim);
}

void AttentionRunner::run(const AttendJob& job, Stream& stream) const {
  if (waves_.empty()) return;
  int64_t entries = 0, placed = 0;
  for (const Segment& segment : job.segments) {
    entries += uploaded_entries(job, segment);
    placed += std::ssize(segment.positions);
  }
  const auto [tables, table_memory] = stream.take(entries * sizeof(int32_t));
  const auto [positions, position_memory] = stream.take(placed * sizeof(int64_t));
  auto* entry = reinterpret_cast<int32_t*>(table_memory);
  auto* position = reinterpret_cast<int64_t*>(position_memory);
  for (const Segment& segment : job.segments) {
    entry = std::copy_n(segment.blocks, table_entries(job, segment), entry);
    if (segment.chosen) entry = std::copy_n(segment.chosen, table_entries(job, segment), entry);
    position = std::ranges::copy(segment.positions, position).out;
  }

  const PoolOperand keys = stream.pool(job.keys), values = stream.pool(job.values);
  const Operand q = stream.input(job.q), mask = stream.input(job.mask);
  const Operand sink_logits = stream.input(job.sink_logits);
  const Operand prior_out = stream.input(job.prior_out), prior_lse = stream.input(job.prior_lse);
  const Operand out = stream.output(job.out), lse = stream.output(job.lse);
  const auto block_size = static_cast<uint32_t>(job.keys.block_size);
  const AttendArguments arguments{
      .keys = keys.argument,
      .values = values.argument,
      .q = q.argument,
      .out = out.argument,
      .lse = lse.argument,
      .mask = mask.argument,
      .sink_logits = sink_logits.argument,
      .prior_out = prior_out.argument,
      .prior_lse = prior_lse.argument,
      .kv_heads = job.keys.heads,
      .group = job.heads_per_kv_head(),
      .block_size = narrow(block_size),
      .block_shift = std::has_single_bit(block_size) ? std::countr_zero(block_size) : -1,
      .causal = job.rule.causal,
      .window = narrow(job.rule.window),
      .sink_tokens = narrow(job.rule.sink_tokens),
      .mask_queries = narrow(job.rule.mask_queries),
      .mask_tokens = narrow(job.rule.mask_tokens),
      .scale = job.rule.scale,
      .softcap = job.rule.softcap,
      .exact = static_cast<int32_t>(job.rule.exact),
      .exact_last = narrow(job.rule.exact_last)};

  double unsubmitted = 0;
  for (const Wave& wave : waves_) {
    const Binding buffers[] = {
        stream.upload(std::span(units_).subspan(wave.first_unit, wave.units)),
        stream.upload(std::span(tasks_).subspan(wave.first_task, wave.tasks)),
        {scratch_.get(), 0},
        {scratch_.get(), wave.units * query_bytes(job, wave.rows)},
        tables,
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
        prior_lse.binding};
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
