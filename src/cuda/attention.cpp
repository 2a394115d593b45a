#include "cuda/attention.h"

#include <algorithm>
#include <cstring>

#include "backend/limits.h"
#include "base/message.h"
#include "formats/table.h"

namespace kvx::cuda {
namespace {

// Merging a shorter part would cost more than splitting saves.
constexpr int64_t kLeastSplitTokens = 2 * kLeastPartTokens;
constexpr int64_t kMostParts = 512;
constexpr int64_t kWaveBytes = 64 << 20;  // of partial results

// The remainder that the stride between tokens in shared memory should have.
int bank_phase(const FormatInfo& format, bool of_values) {
  if (of_values || format.code_type.bytes() == 4) return 16;
  return format.code_type.bytes() == 2 ? 64 : 32;
}

PieceArgument piece_of(const StoredArgument& stored, bool of_values) {
  // The pipeline stages centred rows as floats.
  const FormatInfo& format =
      info(stored.cohorts.tokens ? Format::kFloat32 : static_cast<Format>(stored.format));
  const bool one_group = is_one_group(format.row_shape, stored.dim);
  const int start = one_group ? format.header_bytes : 0;
  const auto bytes_of = [&](int count) {
    return count / kGroupValues * (format.group_bytes - start);
  };
  // The formats with groups are read from shared memory in small loads, so they may lie askew.
  const bool may_skew = format.row_shape != RowShape::kAnySize && !one_group;
  const int most_skew = may_skew ? 15 : 0;
  // The pipeline copies at most 256 bytes of a row at a time.
  const int values = bytes_of(128) + most_skew <= 256 ? 128 : 64;
  const int bytes = bytes_of(std::min(values, padded(stored.dim)));
  const int64_t slots = address_of(stored.codes) | stored.block_stride | stored.slot_stride;
  const int64_t all =
      slots | stored.head_stride | stored.row_bytes | start | (stored.dim > values ? bytes : 0);
  const bool skewed = may_skew && slots % 16 == 0 && all % 16 != 0;
  const int room = bytes + most_skew;
  // Strides at which the lanes of one load meet no bank twice.
  const int period = of_values ? 64 : 128;
  const int phase = bank_phase(format, of_values);
  int unit = all % 4 == 0 ? 4 : 1;
  if (skewed || all % 16 == 0) unit = 16;
  return {.values = values,
          .start = start,
          .bytes = bytes_of(values),
          .stride = static_cast<int32_t>(round_up(std::max(room - phase, 0), period) + phase),
          .unit = unit,
          .skewed = skewed};
}

int stage_bytes(const AttentionShape& shape, const StoredArgument& keys,
                const StoredArgument& values) {
  const int stride = std::max(piece_of(keys, false).stride, piece_of(values, true).stride);
  return shape.tokens() * (4 + stride);
}

int64_t shared_bytes(const AttentionShape& shape, const StoredRows& keys,
                     const StoredRows& values) {
  // The last token's values are read in slabs of 64, also past its piece.
  const int64_t stages =
      kStages * stage_bytes(shape, stored_argument(keys), stored_argument(values)) + 256;
  const int64_t merged =
      shape.splits_rows ? 0 : kWarps * shape.rows() * (shape.values() + kPartialTail);
  return shape.rows() * query_stride(keys.dim) * 4 + std::max(stages, 4 * merged);
}

int64_t slices(const AttentionShape& shape, int dim) {
  return shape.slabs ? ceil_div(dim, shape.values()) : 1;
}

// At most how many tokens a unit sees, whose last row is `row`.
int64_t visible_tokens(const AttendJob& job, const Segment& segment, int64_t row) {
  const int64_t later_queries = segment.count - 1 - row / (job.rows(segment) / segment.count);
  const int64_t before = std::max<int64_t>(segment.end - (job.rule.causal ? later_queries : 0), 0);
  return std::min(before, most_seen_tokens(job.rule) + segment.count);
}

}  // namespace

std::string why_no_attention(const Gpu& gpu, const StoredRows& keys, const StoredRows& values) {
  const int64_t needed = shared_bytes(kDecodeWide, keys, values);
  if (needed <= gpu.shared_bytes) return {};
  return text("keys of size ", keys.dim, " need ", bytes_text(needed),
              " of shared memory, and the ", gpu.name, " has ", bytes_text(gpu.shared_bytes),
              ". Use a smaller head, or the CPU.");
}

AttendArguments attend_arguments(Work& work, const AttendJob& job) {
  const StoredArgument keys = stored_argument(job.keys);
  const StoredArgument values = stored_argument(job.values);
  return {.keys = keys,
          .values = values,
          .key_piece = piece_of(keys, false),
          .value_piece = piece_of(values, true),
          .heads_per_kv_head = job.heads_per_kv_head(),
          .q = work.input(job.q),
          .out = work.output(job.out),
          .lse = work.output(job.lse),
          .mask = work.input(job.mask),
          .sink_logits = work.input(job.sink_logits),
          .prior_out = work.input(job.prior_out),
          .prior_lse = work.input(job.prior_lse),
          .rule = job.rule,
          .kv_heads = job.keys.heads};
}

Schedule::Variant Schedule::variant_for(const Gpu& gpu, const AttendJob& job, int64_t rows) const {
  const auto variant = [&](CUfunction kernel, const AttentionShape& shape) {
    return Variant{kernel, shape, shared_bytes(shape, job.keys, job.values)};
  };
  if (weighs_) return variant(gpu.kernels.weigh_tokens, kWeigh);
  if (rows > 2 * kDecodeTall.rows()) {
    const Variant prefill = variant(gpu.kernels.prefill, kPrefill);
    if (prefill.shared_bytes <= gpu.shared_bytes) return prefill;
  }
  if (rows > kDecode.rows()) {
    const Variant tall = variant(gpu.kernels.decode_tall, kDecodeTall);
    if (tall.shared_bytes <= gpu.shared_bytes) return tall;
  }
  return job.values.dim > kDecode.values() ? variant(gpu.kernels.decode_wide, kDecodeWide)
                                           : variant(gpu.kernels.decode, kDecode);
}

void Schedule::add_unit(const Wave& kind, int64_t task_bytes, Task task) {
  if (waves_.empty() || waves_.back().variant.kernel != kind.variant.kernel ||
      waves_.back().heads != kind.heads || waves_.back().unit_rows != kind.unit_rows ||
      (waves_.back().tasks + task.parts) * task_bytes > kWaveBytes) {
    waves_.push_back(
        {kind.variant, kind.heads, kind.unit_rows, std::ssize(tasks_), std::ssize(units_)});
  }
  Wave& wave = waves_.back();
  units_.push_back(static_cast<int32_t>(wave.tasks));
  for (; task.part < task.parts; ++task.part) tasks_.push_back(task);
  wave.units += 1;
  wave.tasks += task.parts;
  partial_bytes_ = std::max(partial_bytes_, wave.tasks * task_bytes);
}

std::vector<Schedule::Kind> Schedule::sort_into_kinds(const Gpu& gpu, const AttendJob& job) const {
  std::vector<Kind> kinds;
  for (int32_t index = 0; index < std::ssize(job.segments); ++index) {
    const int64_t rows = job.rows(job.segments[index]);
    if (rows == 0) continue;
    const Variant variant = variant_for(gpu, job, rows);
    const int heads = job.heads(job.segments[index]);
    auto kind = std::ranges::find_if(kinds, [&](const Kind& known) {
      return known.wave.variant.kernel == variant.kernel && known.wave.heads == heads;
    });
    if (kind == kinds.end()) kind = kinds.insert(kind, {.wave = {variant, heads}});
    const auto used_rows = static_cast<int>(std::min<int64_t>(rows, variant.shape.rows()));
    kind->wave.unit_rows = std::max(kind->wave.unit_rows, used_rows);
    kind->segments.push_back(index);
  }
  return kinds;
}

void Schedule::add_kind(const Gpu& gpu, const AttendJob& job, const Kind& kind) {
  const Wave& wave = kind.wave;
  // Calls body(task, visible tokens) for each unit.
  const auto for_units = [&](const auto& body) {
    for (const int32_t index : kind.segments) {
      const int64_t rows = job.rows(job.segments[index]);
      // The last rows see the most, so they start first.
      for (int64_t unit = ceil_div(rows, wave.unit_rows) - 1; unit >= 0; --unit) {
        const int64_t first_row = unit * wave.unit_rows;
        const int64_t last_row = std::min(first_row + wave.unit_rows, rows) - 1;
        body(Task{.first_row = first_row, .segment = index},
             visible_tokens(job, job.segments[index], last_row));
      }
    }
  };
  int resident_blocks = 0;
  check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(&resident_blocks, wave.variant.kernel,
                                                             kThreads, wave.variant.shared_bytes),
        "plan a launch");
  const int64_t blocks_of_task = wave.heads * slices(wave.variant.shape, job.values.dim);
  const int64_t tasks_at_once =
      std::max<int64_t>(gpu.multiprocessors * resident_blocks / blocks_of_task, 1);
  double all_tokens = 1e-9;  // It is not 0, as it divides.
  for_units([&](Task, int64_t visible) { all_tokens += visible; });
  // A unit gets its share of the tasks that fill that many rounds.
  const auto parts_of = [&](int64_t visible, int rounds) {
    const auto share = static_cast<int64_t>(visible * (tasks_at_once * rounds + 0.01) / all_tokens);
    return std::clamp<int64_t>(std::min(share, visible / kLeastSplitTokens), 1, kMostParts);
  };

  // The multiprocessors work in rounds, and a round that is not full takes as long as one that is.
  int best_rounds = 1;
  int64_t least_time = INT64_MAX;
  for (const int rounds : {1, 2, 3, 4, 6, 8}) {
    int64_t tasks = 0;
    int64_t longest_part = 0;
    for_units([&](Task, int64_t visible) {
      const int64_t parts = parts_of(visible, rounds);
      tasks += parts;
      longest_part = std::max(longest_part, visible / parts);
    });
    const int64_t time = ceil_div(tasks, tasks_at_once) * (longest_part + kLeastPartTokens);
    if (time >= least_time) continue;
    least_time = time;
    best_rounds = rounds;
  }

  const int64_t task_floats = int64_t{wave.heads} * wave.unit_rows * partial_stride(job.values.dim);
  const int64_t task_bytes = weighs_ ? 0 : task_floats * sizeof(float);
  for_units([&](Task task, int64_t visible) {
    task.parts = static_cast<int32_t>(parts_of(visible, best_rounds));
    add_unit(wave, task_bytes, task);
  });
}

void Schedule::make(const Gpu& gpu, const AttendJob& job, bool weighs) {
  weighs_ = weighs;
  waves_.clear();
  tasks_.clear();
  units_.clear();
  partial_bytes_ = 0;
  for (const Kind& kind : sort_into_kinds(gpu, job)) add_kind(gpu, job, kind);

  const std::span task_bytes = std::as_bytes(std::span(tasks_));
  const std::span unit_bytes = std::as_bytes(std::span(units_));
  bytes_.resize(task_bytes.size() + unit_bytes.size());
  std::ranges::copy(task_bytes, bytes_.begin());
  std::ranges::copy(unit_bytes, bytes_.begin() + task_bytes.size());
}

void Schedule::run(Work& work, AttendArguments job, const void* copy, float* partials) const {
  const auto* const tasks = static_cast<const Task*>(copy);
  const auto* const units = reinterpret_cast<const int32_t*>(tasks + tasks_.size());
  job.partials = partials;
  for (const Wave& wave : waves_) {
    const auto& [kernel, shape, bytes] = wave.variant;
    job.stage_bytes = stage_bytes(shape, job.keys, job.values);
    job.tasks = tasks + wave.first_task;
    job.units = units + wave.first_unit;
    job.heads = wave.heads;
    job.unit_rows = wave.unit_rows;
    work.launch(kernel, job, {wave.tasks, wave.heads, slices(shape, job.values.dim)}, bytes);
    if (weighs_) continue;
    const int64_t floats = 3 * padded(std::max(job.keys.dim, job.values.dim)) +
                           kWarps * partial_stride(job.values.dim);
    work.launch(work.gpu.kernels.finish, job, {wave.units, wave.heads, wave.unit_rows},
                floats * sizeof(float), wave.tasks > 2 * wave.units ? kThreads : kWarp);
  }
}

void Schedule::run(Work& work, Uploads& uploads, const AttendArguments& arguments) const {
  if (waves_.empty()) return;
  run(work, arguments, uploads.send(work, bytes_), work.scratch<float>(partial_bytes_ / 4));
}

}  // namespace kvx::cuda
