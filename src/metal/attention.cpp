#include "metal/attention.h"

#include <algorithm>
#include <bit>

#include "backend/limits.h"
#include "metal/memory.h"

namespace kvx::metal {
namespace {

// A sequence is split until it has this many SIMD groups, enough for the largest Apple GPU. Only
// the sequence itself decides, so its result does not depend on the rest of the batch.
constexpr int64_t kWantedSimdGroups = 2048;
constexpr int64_t kMostParts = 256;
constexpr int64_t kCopyParts = 4;  // that the exact copies of a decode step usually stay within
// A part of a decode step has a tile for each SIMD group. One of a prefill must repay loading its
// queries.
constexpr int64_t kLeastDecodeTokens = kDecodeSimdGroups * kSimdWidth;
constexpr int64_t kLeastPrefillTokens = 256;
// A wave is at most one command buffer. Long sequences are split so that it has this many
// threadgroups.
constexpr double kWaveThreadgroups = 1024;
constexpr int64_t kWaveBytes = 32 << 20;

int64_t partial_bytes(const AttendJob& job, int rows) {
  return job.keys.heads * rows * (round_up(job.values.dim, 32) + kPartialTail) * sizeof(float);
}

int simd_groups_for(int rows) {
  return rows == kPrefillRows ? kPrefillSimdGroups : kDecodeSimdGroups;
}

// For a sequence that has so many SIMD groups for each part.
int64_t parts_for(int64_t simd_groups) {
  return std::min(ceil_div(kWantedSimdGroups, simd_groups), kMostParts);
}

// The rows in each of a segment's units.
int unit_rows(const AttendJob& job, const Segment& segment) {
  const int64_t rows = job.rows(segment);
  if (segment.count > 1 && (segment.count > kMostDecodedQueries || rows > kPrefillRows)) {
    return kPrefillRows;
  }
  // A lane of the decode kernel holds up to 64 sums, and its threadgroup up to 24 KB of rows.
  const int64_t most =
      std::min<int64_t>({8, 16 / ceil_div(job.values.dim, 128),
                         6144 / (round_up(job.keys.dim, 32) + round_up(job.values.dim, 32))});
  return static_cast<int>(rows ? ceil_div(rows, ceil_div(rows, most)) : 0);
}

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

// What the queries [first, last] see. A decode step leaves its own tokens to the second launch,
// whether or not the first stores them, so that the result is the same.
Span span_of(const AttendJob& job, const Segment& segment, int first, int last, bool decodes) {
  const HostVisibility visibility(job, segment);
  Span span{.reach = visibility.reach(first, last), .plain = visibility.plain_tokens(first, last)};
  span.plain.end = std::min(span.plain.end, visibility.limit(first));
  const int64_t newest = decodes ? visibility.limit(last) - (segment.end - segment.count) : 0;
  span.older = narrow(span.reach.visible - std::clamp<int64_t>(newest, 0, span.reach.visible));
  return span;
}

// Whether a query of the segment may see one of the tokens that its step can complete a cohort
// with.
bool sees_latest_cohort(const AttendJob& job, const Segment& segment) {
  const HostVisibility visibility(job, segment);
  const int64_t end = segment.end + segment.gap;
  const int64_t begin = std::max<int64_t>(end - segment.count + 1 - kMostCohortTokens, 0);
  for (int query = 0; query < segment.count; ++query) {
    for (int64_t index = begin; index < end; ++index) {
      if (visibility.sees(query, narrow(index))) return true;
    }
  }
  return false;
}

// One part of a job, as the kernels take it.
struct PartOperand {
  Binding tables;
  StoredOperand keys;
  StoredOperand values;
  PartArgument argument;
};

PartOperand stage_part(Staging& staging, PackedTables& tables, const AttendJob& job) {
  tables.pack(job.segments, job.keys.block_size);
  const StoredOperand keys = staging.stored(job.keys);
  const StoredOperand values = staging.stored(job.values);
  const int64_t positions_at = tables.segments().size();
  return {.tables = staging.upload(tables.bytes()),
          .keys = keys,
          .values = values,
          .argument = {.keys = keys.argument,
                       .values = values.argument,
                       .positions_at = positions_at,
                       .blocks_at = positions_at + std::ssize(tables.positions()),
                       .block_shift = block_shift_of(job.keys.block_size),
                       .rule = job.rule}};
}

// The buffers of KVX_ATTENTION_ARGUMENTS, from buffer 1 on.
enum AttentionBuffer {
  kUnitsBuffer,
  kTasksBuffer,
  kPartialsBuffer,
  kTablesBuffer,
  kKeysBuffer,
  kValuesBuffer,
  kKeyScalesBuffer,
  kValueScalesBuffer,
  kCopyTablesBuffer,
  kKeyCopiesBuffer,
  kValueCopiesBuffer,
  kQueriesBuffer,
  kMaskBuffer,
  kSinkLogitsBuffer,
  kOutBuffer,
  kLseBuffer,
  kNewKeysBuffer,
  kNewValuesBuffer,
  kPlacesBuffer,
  kCopyPlacesBuffer,
  kAttentionBuffers,
};

// A launch whose arguments are still to be filled in.
struct Draft {
  AttendArguments arguments;
  std::vector<Binding> buffers;

  void note_written(std::initializer_list<AttentionBuffer> written) {
    for (const AttentionBuffer index : written) buffers[index].is_written = true;
  }
};

// Returns what all launches of the job have in common. None of its buffers is noted as written.
Draft stage_job(Staging& staging, PackedTables& tables, JobParts jobs, const Object& scratch) {
  const AttendJob& job = jobs.stored;
  Draft draft{{.kv_heads = job.keys.heads, .heads_per_kv_head = job.heads_per_kv_head()},
              std::vector<Binding>(kAttentionBuffers, staging.unused())};
  AttendArguments& arguments = draft.arguments;
  std::vector<Binding>& buffers = draft.buffers;
  buffers[kPartialsBuffer] = {scratch};
  const PartOperand stored = stage_part(staging, tables, job);
  arguments.parts[kStoredPart] = stored.argument;
  buffers[kTablesBuffer] = stored.tables;
  buffers[kKeysBuffer] = stored.keys.codes;
  buffers[kValuesBuffer] = stored.values.codes;
  buffers[kKeyScalesBuffer] = stored.keys.scales;
  buffers[kValueScalesBuffer] = stored.values.scales;
  if (jobs.copies) {
    const PartOperand copies = stage_part(staging, tables, *jobs.copies);
    arguments.parts[kCopiesPart] = copies.argument;
    buffers[kCopyTablesBuffer] = copies.tables;
    buffers[kKeyCopiesBuffer] = copies.keys.codes;
    buffers[kValueCopiesBuffer] = copies.values.codes;
  }
  const auto set = [&](TensorArgument& argument, AttentionBuffer index, const Operand& operand) {
    argument = operand.argument;
    buffers[index] = operand.binding.written(false);
  };
  set(arguments.q, kQueriesBuffer, staging.input(job.q));
  set(arguments.mask, kMaskBuffer, staging.input(job.mask));
  set(arguments.sink_logits, kSinkLogitsBuffer, staging.input(job.sink_logits));
  set(arguments.out, kOutBuffer, staging.output(job.out));
  set(arguments.lse, kLseBuffer, staging.output(job.lse));
  return draft;
}

void add_new_tokens(Draft& draft, const AttendJob& job, const HeldStores& held) {
  const auto& [keys, values] = held.new_tokens.rows;
  draft.arguments.new_tokens = {keys.argument, values.argument, held.tokens, held.copies};
  draft.buffers[kNewKeysBuffer] = keys.binding;
  draft.buffers[kNewValuesBuffer] = values.binding;
  draft.buffers[kPlacesBuffer] = held.places;
  draft.note_written({kKeysBuffer, kValuesBuffer});
  if (job.keys.has_token_scales()) draft.note_written({kKeyScalesBuffer});
  if (job.values.has_token_scales()) draft.note_written({kValueScalesBuffer});
  if (held.copies == 0) return;
  draft.buffers[kCopyPlacesBuffer] = held.copy_places;
  draft.note_written({kKeyCopiesBuffer, kValueCopiesBuffer});
}

void add_cohorts(Draft& draft, Staging& staging, const HeldStores& held) {
  if (held.cohorts.size() == 0) return;
  const auto& [keys, values] = held.cohort_sources.rows;
  draft.arguments.cohorts = {keys.argument, values.argument, held.cohorts.size()};
  draft.buffers[kPlacesBuffer] = held.cohorts.upload(staging);
  draft.note_written({kKeysBuffer, kValuesBuffer});
}

}  // namespace

void compile_attention(JobParts jobs) {
  for (const Segment& segment : jobs.stored.segments) {
    attention_kernels(jobs.stored, jobs.copies, unit_rows(jobs.stored, segment));
  }
}

void AttentionRunner::prepare(JobParts jobs) {
  const AttendJob& job = jobs.stored;
  units_.clear();
  tasks_.clear();
  waves_.clear();
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, int{kPrefillRows}}) {
    for (int32_t index = 0; index < std::ssize(job.segments); ++index) {
      if (unit_rows(job, job.segments[index]) == rows) add_segment(jobs, index, rows);
    }
  }
  int64_t bytes = 0;
  for (const Wave& wave : waves_) {
    // A decoding sequence gets the room for all its later parts too, and for its exact copies.
    const int64_t most_parts = parts_for(wave.heads * kDecodeSimdGroups) + kCopyParts;
    const int64_t tasks = wave.rows == kPrefillRows
                              ? wave.tasks
                              : std::max<int64_t>(std::bit_ceil(2u * wave.tasks), most_parts);
    const int64_t task_bytes = partial_bytes(job, wave.rows);
    const int64_t needed = std::max(wave.tasks, 1) * task_bytes;
    if (needed > scratch_bytes_)
      bytes = std::max({bytes, needed, std::min(tasks * task_bytes, kWaveBytes)});
  }
  if (bytes == 0) return;
  scratch_ = reusable_buffer(bytes);
  scratch_bytes_ = bytes;
}

void AttentionRunner::add_segment(JobParts jobs, int32_t index, int rows) {
  const AttendJob& job = jobs.stored;
  const Segment& segment = job.segments[index];
  const int64_t heads_per_kv_head = job.heads_per_kv_head();
  const int64_t all_rows = job.rows(segment);
  const int64_t simd_groups = ceil_div(all_rows, rows) * job.keys.heads * simd_groups_for(rows);
  const int64_t parts = parts_for(simd_groups);
  const bool decodes = rows != kPrefillRows;
  for (int64_t row = 0; row < all_rows; row += rows) {
    Unit unit{.segment = index,
              .first_head = job.first_head(segment),
              .first_query = narrow(row / heads_per_kv_head),
              .first_member = narrow(row % heads_per_kv_head + job.first_row(segment)),
              .rows = narrow(std::min<int64_t>(rows, all_rows - row))};
    const int32_t last_query = narrow((row + unit.rows - 1) / heads_per_kv_head);
    unit.spans[kStoredPart] = span_of(job, segment, unit.first_query, last_query, decodes);
    if (jobs.copies) {
      unit.spans[kCopiesPart] = span_of(*jobs.copies, jobs.copies->segments[index],
                                        unit.first_query, last_query, decodes);
    }
    add_unit(jobs, rows, job.heads(segment), unit, parts);
  }
}

void AttentionRunner::add_unit(JobParts jobs, int rows, int heads, Unit unit, int64_t parts) {
  const AttendJob& job = jobs.stored;
  const double token_products = 1.0 * rows * (job.keys.dim + job.values.dim);
  const int64_t least = rows == kPrefillRows ? kLeastPrefillTokens : kLeastDecodeTokens;
  const auto most = static_cast<int64_t>(kMostProducts / kWaveThreadgroups / token_products);
  int64_t part_tokens[kParts];
  int32_t tasks = 0;
  double products = 0;
  for (int part = 0; part < kParts; ++part) {
    Span& span = unit.spans[part];
    const int64_t even = std::min(ceil_div(span.older, parts), most);
    part_tokens[part] = std::max(least, round_up(even, kLeastDecodeTokens));
    span.tasks = narrow(ceil_div(span.older, part_tokens[part]));
    tasks += span.tasks;
    products += span.older * token_products * heads;
  }
  const auto has_room = [&](const Wave& wave) {
    return wave.rows == rows && wave.heads == heads && wave.products + products <= kMostProducts &&
           (int64_t{wave.tasks} + tasks) * partial_bytes(job, rows) <= kWaveBytes;
  };
  if (waves_.empty() || !has_room(waves_.back())) {
    waves_.push_back(
        {rows, heads, attention_kernels(job, jobs.copies, rows), units_.size(), tasks_.size()});
  }
  Wave& wave = waves_.back();
  for (int32_t part = 0; part < kParts; ++part) {
    Span& span = unit.spans[part];
    span.first_task = wave.tasks;
    for (int64_t begin = 0; begin < span.older; begin += part_tokens[part]) {
      const int64_t end = std::min<int64_t>(begin + part_tokens[part], span.older);
      tasks_.push_back({wave.units, part, narrow(begin), narrow(end)});
    }
    wave.tasks += span.tasks;
  }
  units_.push_back(unit);
  wave.units += 1;
  wave.products += products;
}

// No task may read a new token, and no row a cohort that is being stored again.
bool AttentionRunner::can_make(const HeldStores& held, JobParts jobs) const {
  const AttendJob& job = jobs.stored;
  if (held.key_plane != job.keys.code_buffer || (held.copies > 0 && !jobs.copies)) return false;
  const auto decodes_all_heads = [&](const Wave& wave) {
    return wave.rows != kPrefillRows && wave.heads == job.keys.heads;
  };
  const auto leaves_them_alone = [&](const Segment& segment) {
    if (segment.count == 0) return true;
    if (segment.count < held.most_count) return false;
    return held.cohorts.size() == 0 || (jobs.copies && !sees_latest_cohort(job, segment));
  };
  return std::ranges::all_of(waves_, decodes_all_heads) &&
         std::ranges::all_of(job.segments, leaves_them_alone);
}

void AttentionRunner::run(JobParts jobs, Stream& stream, const HeldStores* held) {
  if (waves_.empty()) return;
  const AttendJob& job = jobs.stored;
  Staging& staging = stream.staging();
  Draft common = stage_job(staging, tables_, jobs, scratch_);
  if (held && !can_make(*held, jobs)) held = nullptr;
  if (held) stream.drop_held();

  for (const Wave& wave : waves_) {
    common.buffers[kUnitsBuffer] =
        staging.upload(std::span<const Unit>(units_).subspan(wave.first_unit, wave.units));
    common.buffers[kTasksBuffer] =
        staging.upload(std::span<const Task>(tasks_).subspan(wave.first_task, wave.tasks));
    Draft attend = common;
    Draft finish = common;
    attend.note_written({kPartialsBuffer});
    finish.note_written({kOutBuffer});
    if (job.lse.data) finish.note_written({kLseBuffer});
    if (held) add_new_tokens(attend, job, *held);
    if (held) add_cohorts(finish, staging, *held);
    held = nullptr;  // The first wave makes all the stores.

    const StoreArgument& new_tokens = attend.arguments.new_tokens;
    const int64_t width = int64_t{new_tokens.tokens} + new_tokens.copies + wave.tasks;
    const int64_t slices = wave.rows == kPrefillRows ? ceil_div(job.values.dim, kValueSlice) : 1;
    if (width > 0) {
      stream.record({.pipeline = wave.kernels.attend,
                     .arguments = bytes_of(attend.arguments),
                     .buffers = std::move(attend.buffers),
                     .threadgroups = {width, wave.heads, slices},
                     .threads = simd_groups_for(wave.rows) * kSimdWidth,
                     .products = wave.products,
                     .stores_tokens = new_tokens.tokens > 0});
    }
    stream.record(
        {.pipeline = wave.kernels.finish,
         .arguments = bytes_of(finish.arguments),
         .buffers = std::move(finish.buffers),
         .threadgroups = {finish.arguments.cohorts.tokens + wave.units, wave.heads, wave.rows},
         .threads = kSimdWidth});
  }
}

}  // namespace kvx::metal
