#include "hosts/onnxruntime/gqa_cache.h"

#include <algorithm>

#include "hosts/onnxruntime/copy.h"
#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort::gqa {
namespace {

// Returns how many of a sequence's tokens a sliding_window_cache has evicted. Whenever it overflows
// it keeps just the window, so the count depends on the length alone.
int64_t evicted_tokens(int64_t length, int64_t capacity, int64_t window) {
  if (length <= capacity) return 0;
  const int64_t at_once = capacity - window + 1;
  const int64_t evictions = (length - capacity + at_once - 1) / at_once;
  return evictions * at_once;
}

}  // namespace

CacheUpdate::CacheUpdate(const Call& call, const Settings& settings, const Step& step)
    : call_(call), settings_(settings), step_(step) {
  plan_layouts();
  keys_ = make_plane("past_key", step.past_key, step.k, kPresentKey);
  values_ = make_plane("past_value", step.past_value, step.v, kPresentValue);
  for (int64_t sequence = 0; sequence < std::ssize(layouts_); ++sequence) {
    join(keys_, sequence, step.rotary ? &*step.rotary : nullptr);
    join(values_, sequence, nullptr);
  }
}

void CacheUpdate::finish() const {
  if (!settings_.has_present) return;
  for (int64_t sequence = 0; sequence < std::ssize(layouts_); ++sequence) {
    complete_present(keys_, sequence);
    complete_present(values_, sequence);
  }
}

void CacheUpdate::plan_layouts() {
  layouts_.resize(step_.sequences.size());
  if (!settings_.evicts) return;
  const int64_t window = *settings_.rule.window;
  for (size_t sequence = 0; sequence < layouts_.size(); ++sequence) {
    const Growth& growth = step_.sequences[sequence];
    Layout& layout = layouts_[sequence];
    const int64_t first_seen = std::max<int64_t>(growth.start + 1 - window, 0);
    layout.past = evicted_tokens(growth.kept, step_.present_capacity, window);
    layout.present = evicted_tokens(growth.length, step_.present_capacity, window);
    layout.joined = std::min(layout.present, first_seen);
    if (layout.joined != layout.present) outgrows_present_ = true;
  }
}

CacheUpdate::Plane CacheUpdate::make_plane(const char* past_name, const std::optional<Tensor>& past,
                                           const Tensor& added, Output output) const {
  const int64_t batch = added.shape[kBatch];
  const int64_t heads = added.shape[kHeads];
  const int64_t dim = added.shape[kDim];
  Plane plane{.past = past, .added = added};
  if (settings_.has_present) {
    plane.present =
        from_head_major(call_.output(output, {batch, heads, step_.present_capacity, dim}));
    if (past) check_sharing(past_name, *past, *plane.present);
  }
  if (plane.present && !outgrows_present_) {
    plane.joined = *plane.present;
  } else if (past && added.shape[kTokens] == 0) {
    plane.joined = *past;
  } else {
    int64_t tokens = 0;
    for (int64_t sequence = 0; sequence < batch; ++sequence) {
      const Growth& growth = step_.sequences[sequence];
      tokens = std::max(tokens, growth.kept + growth.added - layouts_[sequence].joined);
    }
    plane.joined = from_head_major(allocate(added.dtype, {batch, heads, tokens, dim}));
  }
  return plane;
}

void CacheUpdate::join(const Plane& plane, int64_t sequence, const Rotary* rotary) const {
  const Growth& growth = step_.sequences[sequence];
  const Layout& layout = layouts_[sequence];
  const int64_t kept = growth.kept - layout.joined;
  if (kept > 0) {
    const bool is_in_place = plane.joined.data == plane.past->data;
    const auto move = is_in_place ? shift_rows : copy_rows;
    move(call_, tokens_of(plane.joined, sequence, 0, kept),
         tokens_of(*plane.past, sequence, layout.joined - layout.past, kept));
  }
  if (growth.added == 0) return;
  const Tensor to = tokens_of(plane.joined, sequence, kept, growth.added);
  const Tensor from = tokens_of(plane.added, sequence, 0, growth.added);
  if (rotary) {
    rotary->apply(call_, to, from, step_.positions_of(sequence));
  } else {
    copy_rows(call_, to, from);
  }
}

void CacheUpdate::complete_present(const Plane& plane, int64_t sequence) const {
  const Growth& growth = step_.sequences[sequence];
  const Layout& layout = layouts_[sequence];
  const Tensor& present = *plane.present;
  const int64_t held = growth.kept + growth.added - layout.present;
  if (outgrows_present_) {
    copy_rows(call_, tokens_of(present, sequence, 0, held),
              tokens_of(plane.joined, sequence, layout.present - layout.joined, held));
  }
  // A new buffer must not show what its memory held before.
  const bool is_new = !plane.past || plane.past->data != present.data;
  if (is_new) clear_rows(call_, tokens_of(present, sequence, held, present.shape[kTokens] - held));
}

}  // namespace kvx::ort::gqa
