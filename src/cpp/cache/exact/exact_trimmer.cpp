#include "cache/exact/exact_trimmer.h"

#include <algorithm>

#include "base/warning.h"

namespace kvx::core {
namespace {

// A shorter sequence is mostly copies in any case.
constexpr int64_t kLeastTrimmedLength = 128;
// The copy of an append of up to this many tokens is too small to matter.
constexpr int64_t kShortAppend = 16;
// Copies that make a sequence as large as float16 go until it is below this share of that.
constexpr double kTrimmedShare = 0.75;

}  // namespace

ExactTrimmer::ExactTrimmer(ExactStore& exact, Storage& storage,
                           const std::list<Contents*>& sequences)
    : exact_(exact),
      storage_(storage),
      layout_(storage.layout()),
      sequences_(sequences),
      block_bytes_(layout_.layer_groups.size()),
      copy_bytes_(layout_.layers.size()) {
  for (const int index : exact.layers()) {
    const LayerLayout& layer = layout_.layers[index];
    copy_bytes_[index] = layer.exact_bytes();
    const int64_t values = int64_t{layer.keys.heads} * (layer.keys.dim + layer.values.dim);
    block_bytes_[layer.layer_group].stored += layer.slot_bytes() * layout_.block_size;
    block_bytes_[layer.layer_group].as_float16 += values * kFloat16.bytes() * layout_.block_size;
  }
}

// Counts the copies that only the queries of the latest append need, or a rollback.
int64_t ExactTrimmer::surplus(const ExactCopy& copy) const {
  return copy.length() - copy.latest_begin() - exact_.kept_tokens().last;
}

// ---- Staying below float16 ----

void ExactTrimmer::finish_step(Sequences members, int layer, StepKind kind) noexcept {
  if (exact_.layers().empty()) return;
  // Where not even one latest copy fits, a step's own would pass the limit again and again.
  const bool keeps_none = exact_.kept_tokens().last == 0 && is_reduced();
  for (SequenceState* member : members) {
    Contents& contents = member->contents();
    ExactCopies& copies = contents.exact;
    if (keeps_none && layout_.layers[layer].has_exact_copy) exact_.drop_surplus(copies, layer);
    if (copies.latest_append() <= kShortAppend) continue;
    if (kind == StepKind::kAppend) drop_long_copies(copies, layer);
    stay_below_float16(contents, layer, kind);
    exact_.trim();
  }
}

// A model that appends to this layer is done with the others, even if it attends by itself.
void ExactTrimmer::drop_long_copies(ExactCopies& copies, int layer) noexcept {
  if (copies.latest_append() <= ExactStore::kLongAppend) return;
  for (const int other : exact_.layers()) {
    if (other != layer && surplus(copies[other]) > kShortAppend)
      exact_.drop_surplus_early(copies, other);
  }
}

// Whether the blocks and copies of the sequence take that share of what float16 would. Sequences
// can share blocks and still have copies of their own, so the same is asked of the whole cache.
bool ExactTrimmer::takes_share_of_float16(const Contents& contents, double share) const {
  double own_excess = 0;
  double cache_excess = exact_.used_bytes();
  for (int layer_group = 0; layer_group < std::ssize(block_bytes_); ++layer_group) {
    const auto [stored, as_float16] = block_bytes_[layer_group];
    const double block_excess = stored - share * as_float16;
    own_excess += contents.tokens.table(layer_group).size() * block_excess;
    cache_excess += storage_.blocks(layer_group).used() * block_excess;
  }
  for (const int layer : exact_.layers()) {
    own_excess += std::ssize(contents.exact[layer].slots()) * copy_bytes_[layer];
  }
  return own_excess >= 0 || cache_excess >= 0;
}

// The first layers lose their copies first, as later layers may share the keys of the last ones.
void ExactTrimmer::stay_below_float16(Contents& contents, int layer, StepKind kind) noexcept {
  const int64_t length = contents.tokens.length();
  const bool has_pass_ended = length == contents.tokens.reserved_length();
  if (!has_pass_ended || length < kLeastTrimmedLength || !takes_share_of_float16(contents, 1))
    return;
  ExactCopies& copies = contents.exact;
  for (const int other : exact_.layers()) {
    // A caller that attends with kvx may still do so on a layer that it has only appended to.
    const bool is_awaited = kind != StepKind::kAppend && !copies[other].was_attended();
    if (other == layer || is_awaited) continue;
    exact_.drop_surplus_early(copies, other);
    if (!takes_share_of_float16(contents, kTrimmedShare)) return;
  }
  // After a separate append, any number of calls may attend to this layer's new tokens.
  if (kind != StepKind::kAppendAndAttend || !layout_.layers[layer].has_exact_copy) return;
  if (takes_share_of_float16(contents, 1)) exact_.drop_surplus(copies, layer);
}

void ExactTrimmer::warn_if_attended_late(Sequences members, int layer,
                                         std::span<const Segment> segments) noexcept {
  if (has_warned_of_order_ || !layout_.layers[layer].has_exact_copy) return;
  const int64_t window = layout_.layer_groups[layout_.layers[layer].layer_group].window;
  const int64_t seen_copies = window ? std::min(window, layout_.exact.last) : layout_.exact.last;
  if (seen_copies == 0) return;
  for (const Segment& segment : segments) {
    const ExactCopy& copy = members[segment.batch]->contents().exact[layer];
    if (segment.count == 0 || !copy.was_dropped_unattended()) continue;
    const int64_t first_query = copy.length() - segment.count;
    const int64_t first_needed = first_query + 1 - seen_copies;
    // A lone query needs no more than every drop leaves, unless memory_limit has taken those too.
    if (segment.count == 1 || first_needed >= copy.latest_begin()) continue;
    has_warned_of_order_ = true;
    warn(
        "kvx dropped a layer's copies of exact tokens when another layer was appended to, so "
        "attending to it now is less accurate. Call attend with k= and v=, or attend to each layer "
        "before you append to the next.");
    return;
  }
}

// ---- Staying within memory_limit ----

bool ExactTrimmer::is_reduced() const {
  const ExactTokens kept = exact_.kept_tokens();
  return kept.first < layout_.exact.first || kept.last < layout_.exact.last;
}

// Counts the entries of all sequences' tables.
int64_t ExactTrimmer::table_entries() const {
  int64_t entries = 0;
  for (int layer_group = 0; layer_group < std::ssize(block_bytes_); ++layer_group)
    entries += storage_.blocks(layer_group).table_entries();
  return entries;
}

bool ExactTrimmer::drop_some() noexcept {
  if (drop_surplus(false)) return true;
  if (drop_surplus(true)) {
    // Without latest exact tokens, no query would have seen those copies.
    if (layout_.exact.last > 0) warn_of_limit();
    return true;
  }
  const bool keeps_any = exact_.kept_tokens().first + exact_.kept_tokens().last > 0;
  halve_kept_tokens();
  entries_at_drop_ = table_entries();
  bool has_dropped = false;
  for (Contents* contents : sequences_) has_dropped |= exact_.drop_all_but_kept(contents->exact);
  if (has_dropped) warn_of_limit();
  return has_dropped || keeps_any;
}

// Drops the surplus of the appends that were not short. Returns whether there was any.
bool ExactTrimmer::drop_surplus(bool even_unattended) noexcept {
  bool has_dropped = false;
  for (Contents* contents : sequences_) {
    for (const int layer : exact_.layers()) {
      const ExactCopy& copy = contents->exact[layer];
      if (surplus(copy) <= kShortAppend || !(even_unattended || copy.was_attended())) continue;
      exact_.drop_surplus(contents->exact, layer);
      has_dropped = true;
    }
  }
  return has_dropped;
}

// All sequences lose alike. The very first tokens draw much of the attention, and so go last.
void ExactTrimmer::halve_kept_tokens() noexcept {
  ExactTokens kept = exact_.kept_tokens();
  if (kept.last == 0 || kept.first > std::max<int64_t>(kept.last, KVX_DEFAULT_EXACT_FIRST_)) {
    kept.first /= 2;
  } else {
    kept.last /= 2;
  }
  exact_.set_kept_tokens(kept);
}

void ExactTrimmer::warn_of_limit() noexcept {
  if (has_warned_of_limit_) return;
  has_warned_of_limit_ = true;
  warn(
      "kvx dropped copies of exact tokens to stay within memory_limit, so attention is less "
      "accurate. Raise memory_limit, give a spill_dir that has room, or lower exact_tokens.");
}

void ExactTrimmer::restore_if_sequences_shrank() noexcept {
  if (!is_reduced() || table_entries() > entries_at_drop_ - entries_at_drop_ / 8 - 1) return;
  exact_.set_kept_tokens(layout_.exact);
}

void ExactTrimmer::reset() noexcept {
  exact_.set_kept_tokens(layout_.exact);
  has_warned_of_limit_ = false;
  has_warned_of_order_ = false;
}

}  // namespace kvx::core
