#include "cache/exact/exact_step.h"

#include <algorithm>

#include "backend/checks.h"
#include "backend/limits.h"
#include "base/host_tensor.h"

namespace kvx::core {
namespace {

// A longer copy goes as soon as the step has moved on to another layer.
constexpr int64_t kLongChunk = 256;
constexpr int64_t kKeptPriorFloats = 1 << 18;

// Only the exact tokens within the chosen blocks that join up with either end stay exact.
void clip_to_chosen(const Segment& segment, int64_t block_size, int64_t& head, int64_t& from) {
  const int64_t entries = ceil_div(segment.end, block_size), length = segment.end + segment.gap;
  int64_t leading = 0, first = ceil_div(length, block_size);
  while (leading < entries && leading * block_size < head && segment.chosen[leading] == leading)
    ++leading;
  for (int64_t i = entries - 1;
       i >= 0 && first * block_size > from && segment.chosen[i] == first - 1; --i) {
    --first;
  }
  head = std::min(head, leading * block_size);
  from = std::clamp(first * block_size, from, length);
}

}  // namespace

void ExactStep::reserve(const char* operation, std::span<const Segment> segments) {
  int64_t tokens = 0;
  for (const Segment& segment : segments) {
    std::vector<int32_t>& slots = copy_of(segment.batch).slots;
    const int64_t most = cache_.layout.exact.first + cache_.layout.exact.last + segment.count;
    const int64_t needed = std::min(std::ssize(slots) + segment.count, most);
    if (std::cmp_less(slots.capacity(), needed)) slots.reserve(std::min(2 * needed, most));
    tokens += segment.count;
    // Here, so that the new tokens get that memory.
    std::optional<int>& earlier = members_[segment.batch]->contents.long_copy_layer;
    if (!earlier || segment.count == 0) continue;
    ExactCopy& long_copy = members_[segment.batch]->contents.exact[*earlier];
    if (long_copy.attended) cache_.exact.shorten(*earlier, long_copy);
    earlier.reset();
  }
  cache_.exact.make_room(operation, layer_, tokens);
  cache_.scratch.exact_segments.reserve(segments.size());
}

void ExactStep::store(TransferJob job) {
  std::vector<Segment>& own = cache_.scratch.exact_segments;
  own.clear();
  for (const Segment& segment : job.segments) {
    if (segment.count == 0) continue;
    ExactCopy& copy = copy_of(segment.batch);
    cache_.exact.shorten(layer_, copy);
    cache_.exact.extend(layer_, copy, segment.count);
    if (segment.count > kLongChunk) members_[segment.batch]->contents.long_copy_layer = layer_;
    own.push_back(
        {copy.slots.data(), std::ssize(copy.slots), segment.count, segment.batch, segment.first});
  }
  if (own.empty()) return;
  cache_.exact.trim();
  KVCacheManager& manager = cache_.exact.storage(layer_).manager();
  const LayerPlanes pools = manager.planes(0);
  job.keys = pools.keys;
  job.values = pools.values;
  job.segments = own;
  manager.store(job);
}

void ExactStep::place_prior(AttendJob& job, const Tensor& out) {
  const int64_t floats = out.size() + out.size() / job.values.dim;
  Tensor& kept = cache_.scratch.prior;
  prior_ = kept;
  if (!kept.data || kept.size() < floats) {
    Tensor wanted(nullptr, kFloat32, {floats});
    prior_ = cache_.storage.device().allocate(wanted);
    if (floats <= kKeptPriorFloats) kept = prior_;
  }
  Tensor view = prior_;
  view.ndim = out.ndim;
  view.shape = out.shape;
  view.set_row_major_strides();
  job.prior_out = as_rows(view);
  --view.ndim;
  view.set_row_major_strides();
  view.byte_offset += out.size() * sizeof(float);
  job.prior_lse = as_head_numbers(view);
}

AttendJob ExactStep::attend(AttendJob& job, std::span<Segment> segments, const Tensor& out) {
  std::vector<Segment>& own = cache_.scratch.exact_segments;
  std::vector<int32_t>& slots = cache_.scratch.exact_slots;
  own.clear();
  size_t entries = 0;
  for (Segment& segment : segments) {
    ExactCopy& copy = copy_of(segment.batch);
    copy.attended |= segment.count > 0;
    segment.exact_head = copy.head;
    segment.exact_from = copy.from;
    if (segment.chosen)
      clip_to_chosen(segment, job.keys.block_size, segment.exact_head, segment.exact_from);
    Segment& copied = own.emplace_back(segment);
    copied.chosen = nullptr;
    copied.gap_begin = segment.exact_head;
    copied.gap = segment.exact_from - segment.exact_head;
    entries += copied.end = copy.length() - copied.gap;
  }
  slots.clear();
  slots.reserve(entries);
  for (Segment& copied : own) {
    const std::vector<int32_t>& all = copy_of(copied.batch).slots;
    copied.blocks = slots.data() + slots.size();
    slots.insert(slots.end(), all.begin(), all.begin() + copied.exact_head);
    slots.insert(slots.end(), all.end() - (copied.end - copied.exact_head), all.end());
  }

  job.rule.exact = ExactPart::kExcept;
  job.rule.exact_last = static_cast<int32_t>(cache_.layout.exact.last);
  AttendJob part = job;
  place_prior(job, out);
  KVCacheManager& manager = cache_.exact.storage(layer_).manager();
  const LayerPlanes pools = manager.planes(0);
  part.keys = pools.keys;
  part.values = pools.values;
  part.segments = own;
  part.rule.exact = ExactPart::kOnly;
  part.sink_logits = {};
  part.out = job.prior_out;
  part.lse = job.prior_lse;
  manager.prepare(part);
  manager.attend(part);
  manager.deliver();
  return part;
}

}  // namespace kvx::core
