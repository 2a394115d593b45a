#include "cache/edit/selection.h"

#include <vector>

#include "base/message.h"
#include "cache/sparse/summaries.h"

namespace kvx::core {
namespace {

Packing checked_packing(const char* operation, const Layout& layout, const Selection& selection) {
  selection.sequence->check_between_steps(operation);
  PagedTokens& tokens = selection.sequence->contents().tokens;
  const int64_t length = tokens.reserved_length();
  const int64_t among = selection.drafted.value_or(length);
  if (among < 0 || among > length) {
    fail(operation, ": drafted is ", among, " but must be from 0 to ", length,
         ", the sequence's length.");
  }
  const int64_t base = length - among;
  tokens.check_can_go_back(operation, base);
  int64_t previous = -1;
  for (const int64_t index : selection.indices) {
    if (index < 0 || index >= among) {
      fail<std::out_of_range>(operation, ": indices holds ", index, " but there are ", among,
                              selection.drafted ? " drafted" : "", " tokens, counted from 0.");
    }
    if (index <= previous) {
      fail(operation, ": indices has ", index, " after ", previous,
           ", but must increase. Sort them, and name each token once.");
    }
    for (int layer_group = 0; layer_group < std::ssize(layout.layer_groups); ++layer_group) {
      tokens.check_held(operation, layer_group, {base + index, base + index + 1});
    }
    previous = index;
  }
  return {&tokens, base, selection.indices};
}

void refresh_moved_anchors(CacheState& cache, std::span<const Packing> packings) {
  for (const Packing& packing : packings) {
    const TokenRange moved{packing.first_moved(), packing.new_length()};
    for (int layer = 0; layer < std::ssize(cache.layout().layers); ++layer) {
      refresh_anchors(cache.storage(), *packing.tokens, layer, moved, moved.end);
    }
  }
}

}  // namespace

void select_tokens(const char* operation, CacheState& cache,
                   std::span<const Selection> selections) {
  // All that can fail comes first.
  std::vector<Packing>& packings = cache.packer().empty_list();
  std::vector<PositionMap> kept_positions;
  for (const Selection& selection : selections) {
    packings.push_back(checked_packing(operation, cache.layout(), selection));
    if (selection.drafted) continue;
    const Contents& contents = selection.sequence->contents();
    kept_positions.push_back(contents.history.positions().after_keeping(
        selection.indices, contents.tokens.reserved_length()));
  }
  cache.packer().prepare(operation, packings);

  cache.packer().commit(packings);
  auto positions = kept_positions.begin();
  for (size_t i = 0; i < selections.size(); ++i) {
    Contents& contents = selections[i].sequence->contents();
    const Packing& packing = packings[i];
    cache.exact().pack(contents.exact, packing.base, packing.indices);
    contents.sparse.note_rollback(packing.base);
    cache.truncate(contents, packing.new_length());
    if (selections[i].drafted) {
      contents.history.note_accept(packing.base, packing.first_moved());
    } else {
      contents.history.note_keep(std::move(*positions), packing.first_moved());
      contents.recount(cache.storage());
      ++positions;
    }
  }

  if (cache.layout().sparse) refresh_moved_anchors(cache, packings);
  cache.settle_memory();
}

}  // namespace kvx::core
