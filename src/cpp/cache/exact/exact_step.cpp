#include "cache/exact/exact_step.h"

#include <algorithm>

#include "backend/tensor_rows.h"
#include "base/arithmetic.h"

namespace kvx::core {
namespace {

// In a sparse step, a token stays exact only if chosen blocks join it to its end of the sequence.
void clip_to_chosen(Segment& segment, int64_t block_size) {
  const int64_t entries = ceil_div(segment.end, block_size);
  const int64_t length = segment.end + segment.gap;
  int64_t leading_blocks = 0;
  while (leading_blocks < entries && leading_blocks * block_size < segment.exact_head &&
         segment.chosen[leading_blocks] == leading_blocks) {
    ++leading_blocks;
  }
  int64_t first_trailing = ceil_div(length, block_size);
  for (int64_t entry = entries - 1; entry >= 0; --entry) {
    if (first_trailing * block_size <= segment.exact_from) break;
    if (segment.chosen[entry] != first_trailing - 1) break;
    --first_trailing;
  }
  segment.exact_head = std::min(segment.exact_head, leading_blocks * block_size);
  segment.exact_from = std::clamp(first_trailing * block_size, segment.exact_from, length);
}

}  // namespace

void ExactStep::prepare_store(const char* operation, Sequences members, int layer,
                              std::span<const Segment> segments) {
  int64_t tokens = 0;
  for (const Segment& segment : segments) {
    store_.prepare_append(members[segment.batch]->contents().exact, layer, segment.count);
    tokens += segment.count;
  }
  store_.make_room(operation, layer, tokens);
  segments_.reserve(segments.size());
}

void ExactStep::store(KVCacheManager& manager, Sequences members, int layer,
                      const TransferJob& job) {
  segments_.clear();
  for (const Segment& segment : job.segments) {
    if (segment.count == 0) continue;
    ExactCopies& copies = members[segment.batch]->contents().exact;
    store_.append(copies, layer, segment.count);
    const std::span<const int32_t> slots = copies[layer].slots();
    segments_.push_back({.blocks = slots.data(),
                         .end = std::ssize(slots),
                         .count = segment.count,
                         .batch = segment.batch,
                         .first = segment.first});
  }
  if (segments_.empty()) return manager.store(job);
  store_.trim();
  const LayerPlanes planes = store_.planes(layer);
  TransferJob of_copies = job;
  of_copies.keys = planes.keys;
  of_copies.values = planes.values;
  of_copies.segments = segments_;
  manager.store_with_copies(job, store_.manager(layer), of_copies);
}

// The tokens between the first and the latest are the gap of a segment of copies.
std::span<const Segment> ExactStep::list_copies(Sequences members, int layer,
                                                std::span<Segment> segments, int64_t block_size) {
  segments_.clear();
  int64_t slot_count = 0;
  for (Segment& segment : segments) {
    const ExactCopies& copies = members[segment.batch]->contents().exact;
    segment.exact_head = copies[layer].first_end();
    segment.exact_from = copies[layer].latest_begin();
    if (segment.chosen) clip_to_chosen(segment, block_size);
    Segment& of_copies = segments_.emplace_back(segment);
    of_copies.chosen = nullptr;
    of_copies.frame = {};
    of_copies.gap_begin = segment.exact_head;
    of_copies.gap = segment.exact_from - segment.exact_head;
    of_copies.end = copies[layer].length() - of_copies.gap;
    slot_count += of_copies.end;
  }
  slots_.clear();
  slots_.reserve(slot_count);
  for (Segment& segment : segments_) {
    const std::span<const int32_t> all = members[segment.batch]->contents().exact[layer].slots();
    segment.blocks = slots_.data() + slots_.size();
    slots_.insert(slots_.end(), all.begin(), all.begin() + segment.exact_head);
    slots_.insert(slots_.end(), all.end() - (segment.end - segment.exact_head), all.end());
  }
  return segments_;
}

// Points the job's prior results at float32 memory in the shape of `out`.
void ExactStep::place_result(int layer, AttendJob& job, const Tensor& out) {
  const int64_t floats = out.size() + out.size() / job.values.dim;
  FloatScratch& result = floats > FloatScratch::kMostKeptFloats ? large_result_ : kept_result_;
  Tensor view = result.reserve(store_.device(layer), floats);
  view.ndim = out.ndim;
  view.shape = out.shape;
  view.set_row_major_strides();
  job.prior_out = as_rows(view);
  --view.ndim;
  view.set_row_major_strides();
  view.byte_offset += out.size() * sizeof(float);
  job.prior_lse = as_head_numbers(view);
}

void ExactStep::finish() noexcept {
  if (large_result_.release_if_large()) slots_ = std::vector<int32_t>();
}

void ExactStep::note_attended(Sequences members, int layer,
                              std::span<const Segment> segments) noexcept {
  for (const Segment& segment : segments) {
    if (segment.count > 0) store_.note_attended(members[segment.batch]->contents().exact, layer);
  }
}

AttendJob ExactStep::split(Sequences members, int layer, AttendJob& job,
                           std::span<Segment> segments) {
  note_attended(members, layer, segments);
  const LayerPlanes planes = store_.planes(layer);
  AttendJob over_copies =
      split_off_copies(job, planes.keys, planes.values, store_.exact_tokens().last);
  over_copies.segments = list_copies(members, layer, segments, job.keys.block_size);
  return over_copies;
}

void ExactStep::attend(int layer, AttendJob& over_copies, AttendJob& job, const Tensor& out) {
  place_result(layer, job, out);
  over_copies.out = job.prior_out;
  over_copies.lse = job.prior_lse;
  KVCacheManager& manager = store_.manager(layer);
  manager.prepare(over_copies);
  manager.attend(over_copies);
  manager.deliver();
}

}  // namespace kvx::core
