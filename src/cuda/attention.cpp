#include "cuda/attention.h"

#include <algorithm>

namespace kvx::cuda {
namespace {

// Merging a shorter part would cost more than splitting saves.
constexpr int64_t kLeastSplitTokens = 2 * kLeastPartTokens;
constexpr int64_t kMostParts = 512;
constexpr int64_t kMostPartsOfCopies = 8;
constexpr int64_t kWaveBytes = 128 << 20;  // of partial results

// At most how many tokens a unit sees, whose last row is `row`.
int64_t visible_tokens(const AttendJob& job, const Segment& segment, int64_t row) {
  const int64_t later_queries = segment.count - 1 - row / (job.rows(segment) / segment.count);
  const int64_t before = std::max<int64_t>(segment.end - (job.rule.causal ? later_queries : 0), 0);
  int64_t most = most_seen_tokens(job.rule);
  if (job.rule.exact == ExactPart::kOnly) {
    most = std::min(most, segment.exact_head + job.rule.exact_last);
  }
  return std::min(before, most + std::min<int64_t>(segment.count, kThreads));
}

int64_t resident_blocks(const Gpu& gpu, const Variant& variant) {
  int blocks = 0;
  check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &blocks, variant.kernel, variant.warps * kWarp, variant.shared_bytes),
        "plan a launch");
  return int64_t{blocks} * gpu.multiprocessors;
}

}  // namespace

template <class Choose>
void Schedule::sort_into_kinds(const Gpu& gpu, JobPair jobs, const Choose& variant_for) {
  const AttendJob& job = jobs.stored;
  kinds_.clear();
  fixed_tasks_ = 0;
  Variant variant{};
  int64_t variant_rows = 0;
  for (int32_t index = 0; index < std::ssize(job.segments); ++index) {
    const int64_t rows = job.rows(job.segments[index]);
    if (rows == 0) continue;
    if (rows != variant_rows) variant = variant_for(variant_rows = rows);
    const int heads = job.heads(job.segments[index]);
    auto kind = std::ranges::find_if(kinds_, [&](const Kind& known) {
      return known.variant.kernel == variant.kernel && known.heads == heads;
    });
    if (kind == kinds_.end()) kind = kinds_.insert(kind, {.variant = variant, .heads = heads});
    const auto used_rows = static_cast<int>(std::min<int64_t>(rows, variant.rows));
    kind->unit_rows = std::max(kind->unit_rows, used_rows);
    kind->units += ceil_div(rows, variant.rows);
    kind->segments.push_back(index);
  }
  for (Kind& kind : kinds_) {
    // Few units must be split into many parts, and larger blocks leave fewer of those to merge.
    if (kind.variant.family == Variant::kTunedDecode) {
      const int most = kind.units * kind.heads <= gpu.multiprocessors / 2 ? 8 : kWarps;
      kind.variant = with_warps(gpu, jobs, kind.variant, most);
    }
    const int64_t blocks_of_task = kind.heads * kind.variant.slices;
    kind.tasks_at_once = std::max<int64_t>(resident_blocks(gpu, kind.variant) / blocks_of_task, 1);
  }
}

void Schedule::list_units(JobPair jobs, const Kind& kind) {
  const AttendJob& job = jobs.stored;
  listed_.clear();
  for (const int32_t index : kind.segments) {
    const int64_t rows = job.rows(job.segments[index]);
    const int64_t rows_per_query = rows / job.segments[index].count;
    for (int64_t first_row = 0; first_row < rows; first_row += kind.unit_rows) {
      const int64_t last_row = std::min(first_row + kind.unit_rows, rows) - 1;
      Unit& unit = listed_.emplace_back();
      unit.task = {.segment = index,
                   .first_query = static_cast<int32_t>(first_row / rows_per_query),
                   .first_member = static_cast<int32_t>(first_row % rows_per_query),
                   .rows = static_cast<int32_t>(last_row + 1 - first_row)};
      unit.visible[kStored] = visible_tokens(job, job.segments[index], last_row);
      if (!jobs.copies) continue;
      unit.visible[kCopies] = visible_tokens(*jobs.copies, jobs.copies->segments[index], last_row);
      unit.task.parts[kCopies] = static_cast<int32_t>(
          std::clamp<int64_t>(unit.visible[kCopies] / kLeastSplitTokens, 1, kMostPartsOfCopies));
    }
  }
}

void Schedule::choose_parts(const Kind& kind) {
  double all_tokens = 1e-9;  // It is not 0, as it divides.
  for (const Unit& unit : listed_) all_tokens += unit.visible[kStored];
  const int64_t at_once = kind.tasks_at_once;
  // A unit gets its share of the tasks that fill that many rounds.
  const auto parts_of = [&](const Unit& unit, int rounds) {
    const int64_t visible = unit.visible[kStored];
    const auto share = static_cast<int64_t>(visible * (at_once * rounds + 0.01) / all_tokens);
    return std::clamp<int64_t>(std::min(share, visible / kLeastSplitTokens), 1, kMostParts);
  };

  // The multiprocessors work in rounds, and a round that is not full takes as long as one that is.
  int best_rounds = 1;
  int64_t least_time = INT64_MAX;
  const int64_t task_cost = kind.variant.warps * kWarp;  // in tokens
  for (const int rounds : {1, 2, 3, 4, 6, 8}) {
    if (rounds > kind.most_rounds) break;
    int64_t tasks = 0;
    int64_t longest_part = 0;
    for (const Unit& unit : listed_) {
      const int64_t parts = parts_of(unit, rounds);
      tasks += parts;
      longest_part = std::max(longest_part, unit.visible[kStored] / parts);
    }
    // With parts of unequal length, the short ones fill the gaps that the long ones leave.
    const auto evenly = static_cast<int64_t>(all_tokens + tasks * task_cost) / at_once;
    const int64_t time = std::min(ceil_div(tasks, at_once) * (longest_part + task_cost),
                                  std::max(evenly, longest_part) + longest_part / 2);
    if (time >= least_time) continue;
    least_time = time;
    best_rounds = rounds;
  }
  for (Unit& unit : listed_) {
    unit.task.parts[kStored] = static_cast<int32_t>(parts_of(unit, best_rounds));
  }
  // The longest parts start first.
  std::ranges::stable_sort(listed_, std::greater{}, [](const Unit& unit) {
    return unit.visible[kStored] / unit.task.parts[kStored] / kLeastPartTokens;
  });
}

void Schedule::add_unit(size_t kind, int64_t task_bytes, Task task) {
  const int32_t parts = task.parts[kStored] + task.parts[kCopies];
  if (waves_.empty() || waves_.back().kind != kind ||
      (!fixed_tasks_ && (waves_.back().tasks + parts) * task_bytes > kWaveBytes)) {
    waves_.push_back({kind, std::ssize(tasks_), std::ssize(units_), arrivals_});
  }
  Wave& wave = waves_.back();
  units_.push_back(static_cast<int32_t>(wave.tasks));
  task.unit = static_cast<int32_t>(wave.units);
  for (; task.part < parts; ++task.part) tasks_.push_back(task);
  wave.units += 1;
  wave.tasks += parts;
  if (kinds_[kind].variant.finishes()) arrivals_ += kinds_[kind].heads;
  partial_bytes_ = std::max(partial_bytes_, std::max(wave.tasks, fixed_tasks_) * task_bytes);
}

void Schedule::split(JobPair jobs) {
  waves_.clear();
  tasks_.clear();
  units_.clear();
  arrivals_ = 0;
  partial_bytes_ = 0;
  for (size_t index = 0; index < kinds_.size(); ++index) {
    const Kind& kind = kinds_[index];
    list_units(jobs, kind);
    choose_parts(kind);
    const int64_t floats =
        int64_t{kind.heads} * kind.unit_rows * partial_stride(jobs.stored.values.dim);
    const int64_t bytes = kind.variant.family == Variant::kWeighing ? 0 : floats * sizeof(float);
    for (const Unit& unit : listed_) add_unit(index, bytes, unit.task);
  }
  if (fixed_tasks_) {
    tasks_.resize(fixed_tasks_);
    waves_[0].tasks = fixed_tasks_;
  }
  pack();
}

// The bytes are the tasks, the units, and the arrivals.
void Schedule::pack() {
  const std::span task_bytes = std::as_bytes(std::span(tasks_));
  const std::span unit_bytes = std::as_bytes(std::span(units_));
  bytes_.assign(task_bytes.size() + unit_bytes.size() + arrivals_ * sizeof(int32_t), {});
  std::ranges::copy(task_bytes, bytes_.begin());
  std::ranges::copy(unit_bytes, bytes_.begin() + task_bytes.size());
}

void Schedule::make(const Gpu& gpu, JobPair jobs) {
  sort_into_kinds(gpu, jobs, [&](int64_t rows) { return choose_variant(gpu, jobs, rows, false); });
  split(jobs);
}

void Schedule::make_weighing(const Gpu& gpu, const AttendJob& job) {
  sort_into_kinds(gpu, {job}, [&](int64_t) { return weighing_variant(gpu, job); });
  split({job});
}

void Schedule::make_fixed(const Gpu& gpu, JobPair longest) {
  sort_into_kinds(gpu, longest,
                  [&](int64_t rows) { return choose_variant(gpu, longest, rows, true); });
  Kind& kind = kinds_[0];
  // Each task that a step does not need still starts a block, so a few units get a single round.
  kind.most_rounds =
      static_cast<int>(std::min<int64_t>(ceil_div(4 * kind.units, kind.tasks_at_once), 4));
  list_units(longest, kind);
  int64_t most_parts = 0;
  for (const Unit& unit : listed_) {
    most_parts += std::clamp<int64_t>(unit.visible[kStored] / kLeastSplitTokens, 1, kMostParts);
    fixed_tasks_ += unit.task.parts[kCopies];
  }
  // Every unit but the longest may get one part more than its share.
  fixed_tasks_ += std::min(most_parts, kind.most_rounds * kind.tasks_at_once + kind.units - 1);
  split(longest);
}

void Schedule::launch_finish(Work& work, WaveArguments& arguments, const Wave& wave) const {
  const AttendArguments& job = arguments.sources[kStored];
  // Fast prefill finishes most rows that have one part, and then this only has to check them.
  const bool only_checks = kinds_[wave.kind].variant.family == Variant::kFastPrefill &&
                           wave.tasks == wave.units && job.sink_logits.type == kAbsent &&
                           job.prior_lse.type == kAbsent;
  arguments.finished_rows = only_checks ? kWarp : 1;
  const int64_t warp_bytes = finishing_floats(job.keys.dim, job.values.dim) * sizeof(float);
  const auto warps =
      static_cast<int>(std::min<int64_t>(kWarps, work.gpu.shared_bytes / warp_bytes));
  const int64_t blocks = ceil_div(arguments.unit_rows, warps * arguments.finished_rows);
  work.launch(work.gpu.kernels.finish, arguments, {wave.units * arguments.heads, blocks, 1},
              warps * warp_bytes, warps * kWarp);
}

void Schedule::run(Work& work, WaveArguments& arguments, const void* copy, float* partials,
                   bool are_from_host) const {
  const auto* const tasks = static_cast<const Task*>(copy);
  const auto* const units = reinterpret_cast<const int32_t*>(tasks + tasks_.size());
  auto* const arrivals = const_cast<int32_t*>(units + units_.size());
  const AttendArguments& job = arguments.sources[kStored];
  const int64_t finishing_bytes = finishing_floats(job.keys.dim, job.values.dim) * sizeof(float);
  arguments.partials = partials;
  for (const Wave& wave : waves_) {
    const Kind& kind = kinds_[wave.kind];
    const Variant& variant = kind.variant;
    arguments.tasks = tasks + wave.first_task;
    arguments.units = units + wave.first_unit;
    arguments.arrivals = arrivals + wave.first_arrival;
    arguments.heads = kind.heads;
    arguments.unit_rows = kind.unit_rows;
    arguments.stage_bytes = variant.stage_bytes;
    arguments.term_rows = variant.term_rows;
    arguments.finishing_warps = static_cast<int32_t>(
        std::min<int64_t>(variant.warps, variant.shared_bytes / finishing_bytes));
    const Grid grid{wave.tasks * kind.heads, 1, variant.slices};
    const int threads = variant.warps * kWarp;
    if (variant.family == Variant::kTunedDecode && are_from_host) {
      work.launch_early(variant.kernel, arguments, grid, variant.shared_bytes, threads);
    } else {
      work.launch(variant.kernel, arguments, grid, variant.shared_bytes, threads);
    }
    if (!variant.finishes() && variant.family != Variant::kWeighing) {
      launch_finish(work, arguments, wave);
    }
  }
}

void Schedule::run(Work& work, Uploads& uploads, WaveArguments& arguments) const {
  if (waves_.empty()) return;
  run(work, arguments, uploads.send(work, bytes_), work.scratch<float>(partial_bytes_ / 4));
}

}  // namespace kvx::cuda
