#include "cache/private_api.h"

#include "base/message.h"
#include "cache/attend/step.h"
#include "cache/handles.h"

namespace kvx::core {

DLDevice device_of(const Cache& cache) { return cache_of(cache).device().id(); }
DLDevice device_of(const Sequence& sequence) { return cache_of(sequence).device().id(); }
DLDevice device_of(const Batch& batch) { return cache_of(batch).device().id(); }
const Layout& layout_of(const Cache& cache) { return cache_of(cache).layout(); }
const Layout& layout_of(const Sequence& sequence) { return cache_of(sequence).layout(); }
const Layout& layout_of(const Batch& batch) { return cache_of(batch).layout(); }

Sequence fork_in_mid_step(const Sequence& sequence) {
  Sequence child = make_sibling(sequence);
  const auto lock = state_of(sequence).enter("fork");
  Contents& contents = state_of(child).contents();
  contents = Contents(state_of(sequence).contents());
  cache_of(child).share(contents);
  // Both sequences will write the slots of the open step, so the child gets its own.
  cache_of(child).pager().unshare_open_step("fork", contents.tokens);
  cache_of(child).admit(contents);
  return child;
}

bool can_attend_to_latents(const Cache& cache) {
  const Layout& layout = layout_of(cache);
  for (int layer = 0; layer < std::ssize(layout.layers); ++layer) {
    if (!can_attend_to_latents(layout, layer)) return false;
  }
  return true;
}

Tensor attend_to_latents(const Batch& batch, int64_t layer, const Tensor& q, const Tensor& mask,
                         double scale) {
  LayerStep step("attend", cache_of(batch), layer, {members_of(batch), true});
  return step.attend_to_latents(q, {.causal = false, .scale = scale, .mask = &mask}).out;
}

bool has_lost_tokens(const Cache& cache) {
  CacheState& state = cache_of(cache);
  const auto lock = state.enter();
  return state.storage().manager().has_lost_tokens();
}

void set_checkpoint(Sequence& sequence, bool on) {
  const auto lock = state_of(sequence).enter("checkpoint");
  state_of(sequence).contents().tokens.set_checkpoint(on);
}

void place_next_tokens(Sequence& sequence, std::span<const int64_t> positions) {
  const auto lock = state_of(sequence).enter("shift");
  Contents& contents = state_of(sequence).contents();
  const int64_t length = contents.tokens.length();
  int64_t least = length == 0 ? 0 : contents.history.positions().position_of(length - 1) + 1;
  for (const int64_t position : positions) {
    if (position < least || position > INT64_MAX / 4) {
      fail("shift: a token has the position ", position, " where at least ", least,
           " is due. Positions must rise: pass no draft tree or image grid, or else shift=False.");
    }
    least = position + 1;
  }
  contents.history.note_positions(length, positions);
}

void note_queries(const Batch& batch, int64_t layer, const Tensor& q) {
  LayerStep("attend", cache_of(batch), layer, {members_of(batch), true}).note_queries(q);
}

}  // namespace kvx::core
