// The calls that read and write a sparse cache's importance and anchors.
#include <algorithm>

#include "backend/checks.h"
#include "base/message.h"
#include "base/numbers.h"
#include "cache/sparse/summaries.h"
#include "cache/state.h"

namespace kvx {
namespace {

using core::TokenRange;

// One call on one layer's summaries. It holds the cache's lock.
class SummaryAccess {
 public:
  SummaryAccess(const char* operation, core::SequenceState& sequence, int64_t layer)
      : lock_(sequence.enter(operation)),
        cache_(sequence.cache()),
        contents_(sequence.contents()),
        checks_{operation, cache_.device().id()},
        layer_(cache_.checked_layer(operation, layer)),
        layout_(cache_.layout().layers[layer_]) {
    core::check_has_block_anchors(operation, cache_.layout(), layer_);
  }

  Tensor read_importance(int64_t start, std::optional<int64_t> stop) const {
    const TokenRange tokens{start, stop.value_or(length())};
    checks_.range(tokens.begin, tokens.end, layer_, length(), "tokens");
    const Tensor floats = allocate_host({nullptr, kFloat32, {tokens.size(), layout_.keys.heads}});
    for_importance(tokens, floats, [](Device& device, float* plane, void* given, int64_t bytes) {
      device.read_bytes(given, plane, bytes);
    });
    return floats;
  }

  void write_importance(int64_t start, const Tensor& given, bool adds) {
    const Tensor rows =
        checked_rows("importance", given, {nullptr, kFloat32, {0, layout_.keys.heads}});
    const TokenRange tokens{start, core::end_of_rows(start, rows)};
    checks_.range(tokens.begin, tokens.end, layer_, length(), "tokens");
    const Tensor floats = as_floats(rows);
    if (adds) {
      const Tensor earlier = read_importance(tokens.begin, tokens.end);
      for (int64_t i = 0; i < floats.size(); ++i) floats_of(floats)[i] += floats_of(earlier)[i];
    }
    unshare(tokens);
    for_importance(tokens, floats, [](Device& device, float* plane, void* given, int64_t bytes) {
      device.write_bytes(plane, given, bytes);
    });
    if (layout_.summaries.kind == Anchor::kDynamic) {
      core::refresh_anchors(cache_.storage(), contents_.tokens, layer_, tokens, length());
    }
  }

  Tensor read_anchors(int64_t start, std::optional<int64_t> stop) const {
    const int64_t end = stop.value_or(full_blocks());
    checks_.range(start, end, layer_, full_blocks(), "full blocks");
    const Tensor floats = allocate_host(anchors_shape(end - start));
    const LayerPlanes planes = settled_planes();
    std::vector<std::byte> block(layout_.summaries.block_bytes);
    for (int64_t i = 0; i < end - start; ++i) {
      get_device(planes.keys.memory)
          .read_bytes(block.data(), anchors_of(planes, start + i), std::ssize(block));
      for_anchor_rows(block, floats, i, [&](std::byte* stored, float* row) {
        host_device().widen(row, stored, anchor_type(), layout_.keys.dim);
      });
    }
    return floats;
  }

  void write_anchors(int64_t start, const Tensor& given) {
    const Tensor rows = checked_rows("anchors", given, anchors_shape(0));
    const int64_t end = core::end_of_rows(start, rows);
    checks_.range(start, end, layer_, full_blocks(), "full blocks");
    const Tensor floats = as_floats(rows);
    const int64_t block_size = cache_.layout().block_size;
    unshare({start * block_size, end * block_size});
    const LayerPlanes planes = settled_planes();
    std::vector<std::byte> block(layout_.summaries.block_bytes);
    for (int64_t i = 0; i < end - start; ++i) {
      for_anchor_rows(block, floats, i, [&](std::byte* stored, const float* row) {
        host_device().narrow(stored, anchor_type(), row, layout_.keys.dim);
      });
      get_device(planes.keys.memory)
          .write_bytes(anchors_of(planes, start + i), block.data(), std::ssize(block));
    }
    if (start < end) contents_.sparse.set_has_written_anchors(true);
  }

  std::optional<Tensor> chosen_blocks() const {
    const core::BlockChoice& choice = contents_.sparse.choice(layer_);
    if (choice.lists == 0) return std::nullopt;
    const Tensor result = allocate_host({nullptr, kInt32, {choice.lists, choice.list_size()}});
    std::ranges::copy(choice.blocks, reinterpret_cast<int32_t*>(result.bytes()));
    return result;
  }

 private:
  static float* floats_of(const Tensor& tensor) { return reinterpret_cast<float*>(tensor.bytes()); }

  static Tensor as_floats(const Tensor& tensor) {
    Tensor like = tensor;
    like.dtype = kFloat32;
    const Tensor floats = allocate_host(like);
    const Tensor compact = clone_host(tensor);
    for (int64_t i = 0; i < floats.size(); ++i) {
      floats_of(floats)[i] =
          load_number(compact.bytes() + i * compact.dtype.bytes(), compact.dtype);
    }
    return floats;
  }

  int64_t length() const { return contents_.tokens.length(layer_); }
  int64_t full_blocks() const { return length() / cache_.layout().block_size; }
  DType anchor_type() const { return info(layout_.summaries.format).code_type; }
  Tensor anchors_shape(int64_t blocks) const {
    return {
        nullptr, kFloat32, {blocks, layout_.summaries.count, layout_.keys.heads, layout_.keys.dim}};
  }

  // Returns a caller's tensor on the host. Its first axis may have any size.
  Tensor checked_rows(const char* name, const Tensor& tensor, Tensor wanted) const {
    checks_.numbers(name, tensor);
    wanted.shape[0] = tensor.ndim ? tensor.shape[0] : 0;
    checks_.same_shape(name, tensor, wanted);
    // Earlier work on the device may still be computing the tensor.
    if (!is_host(tensor.device)) cache_.storage().manager().synchronize();
    return to_host(tensor);
  }

  void unshare(TokenRange tokens) {
    cache_.pager().unshare(checks_.operation, contents_.tokens, layout_.layer_group, tokens);
    cache_.settle_memory();
  }

  LayerPlanes settled_planes() const {
    cache_.storage().manager().synchronize();
    return cache_.storage().manager().planes(layer_);
  }

  // Calls copy(device, place in the plane, place in `floats`, bytes) for each run of slots.
  template <class Copy>
  void for_importance(TokenRange tokens, const Tensor& floats, const Copy& copy) const {
    const LayerPlanes planes = settled_planes();
    Device& device = get_device(planes.keys.memory);
    std::byte* given = floats.bytes();
    contents_.tokens.for_slot_runs(layout_.layer_group, tokens, [&](int64_t slot, int64_t count) {
      const int64_t bytes = count * layout_.importance_bytes();
      copy(device, planes.summaries.importance + slot * layout_.keys.heads, given, bytes);
      given += bytes;
    });
  }

  std::byte* anchors_of(const LayerPlanes& planes, int64_t entry) const {
    const int32_t block = contents_.tokens.table(layout_.layer_group)[entry];
    return planes.summaries.anchors + block * layout_.summaries.block_bytes;
  }

  // Calls body(stored row, caller's row) for each anchor of each head. The plane has a block as
  // [heads, anchors, padded dim], and the caller as [anchors, heads, dim].
  template <class Body>
  void for_anchor_rows(std::span<std::byte> block, const Tensor& floats, int64_t index,
                       const Body& body) const {
    const Summaries& summaries = layout_.summaries;
    const int64_t row_bytes = summaries.width * anchor_type().bytes();
    float* row = floats_of(floats) + index * floats.strides[0];
    for (int anchor = 0; anchor < summaries.count; ++anchor) {
      for (int head = 0; head < layout_.keys.heads; ++head) {
        body(&block[(head * summaries.count + anchor) * row_bytes], row);
        row += layout_.keys.dim;
      }
    }
  }

  const std::unique_lock<std::mutex> lock_;
  core::CacheState& cache_;
  core::Contents& contents_;
  const Checks checks_;
  const int layer_;
  const LayerLayout& layout_;
};

// Returns the given layer or, without one, all that have summaries. They are in one layer group.
std::vector<int> layers_with_summaries(const char* operation, const core::CacheState& cache,
                                       std::optional<int64_t> layer) {
  for (const LayerGroup& layer_group : cache.layout().layer_groups) {
    if (!layer && cache.layout().sparse && !layer_group.window) return layer_group.layers;
  }
  const int checked = cache.checked_layer(operation, layer.value_or(0));
  core::check_has_summaries(operation, cache.layout(), checked);
  return {checked};
}

void unshare_all(const char* operation, core::SequenceState& sequence, int layer) {
  core::PagedTokens& tokens = sequence.contents().tokens;
  const int layer_group = sequence.cache().layout().layers[layer].layer_group;
  sequence.cache().pager().unshare(operation, tokens, layer_group, {0, tokens.reserved_length()});
  sequence.cache().settle_memory();
}

}  // namespace

Tensor Sequence::read_importance(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  return SummaryAccess("read_importance", *state_, layer).read_importance(start, stop);
}

void Sequence::write_importance(int64_t layer, int64_t start, const Tensor& importance) {
  SummaryAccess("write_importance", *state_, layer).write_importance(start, importance, false);
}

void Sequence::add_importance(int64_t layer, int64_t start, const Tensor& importance) {
  SummaryAccess("add_importance", *state_, layer).write_importance(start, importance, true);
}

Tensor Sequence::read_anchors(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  return SummaryAccess("read_anchors", *state_, layer).read_anchors(start, stop);
}

void Sequence::write_anchors(int64_t layer, int64_t start, const Tensor& anchors) {
  SummaryAccess("write_anchors", *state_, layer).write_anchors(start, anchors);
}

std::optional<Tensor> Sequence::chosen_blocks(int64_t layer) const {
  return SummaryAccess("chosen_blocks", *state_, layer).chosen_blocks();
}

std::optional<Tensor> Sequence::tokens_read(int64_t layer) const {
  const auto lock = state_->enter("tokens_read");
  const Layout& layout = state_->cache().layout();
  const int index = state_->cache().checked_layer("tokens_read", layer);
  if (!layout.has_sketches()) {
    fail("tokens_read: the cache has no sketches. Build it with the anchor 'sketch', or for",
         " another anchor call chosen_blocks.");
  }
  core::check_has_summaries("tokens_read", layout, index);
  const std::span heads = state_->contents().sparse.sketch_history(index).heads;
  if (heads.empty()) return std::nullopt;
  const Tensor counts = allocate_host({nullptr, kInt64, {std::ssize(heads)}});
  std::ranges::transform(heads, reinterpret_cast<int64_t*>(counts.bytes()),
                         &core::HeadHistory::tokens_read);
  return counts;
}

void Sequence::clear_importance(std::optional<int64_t> layer) {
  const auto lock = state_->enter("clear_importance");
  core::CacheState& cache = state_->cache();
  const core::PagedTokens& tokens = state_->contents().tokens;
  const std::vector<int> layers = layers_with_summaries("clear_importance", cache, layer);
  core::check_has_block_anchors("clear_importance", cache.layout(), layers[0]);
  unshare_all("clear_importance", *state_, layers[0]);
  for (const int index : layers) {
    const int64_t length = tokens.length(index);
    core::zero_importance(cache.storage(), tokens, index, {0, length});
    if (cache.layout().sparse->anchor == Anchor::kDynamic) {
      core::refresh_anchors(cache.storage(), tokens, index, {0, length}, length);
    }
  }
}

void Sequence::rebuild_anchors(std::optional<int64_t> layer) {
  const auto lock = state_->enter("rebuild_anchors");
  core::CacheState& cache = state_->cache();
  core::Contents& contents = state_->contents();
  const std::vector<int> layers = layers_with_summaries("rebuild_anchors", cache, layer);
  // Without written anchors, every holder of a block already has the ones that this makes.
  if (contents.sparse.has_written_anchors()) unshare_all("rebuild_anchors", *state_, layers[0]);
  for (const int index : layers) {
    const int64_t length = contents.tokens.length(index);
    core::refresh_anchors(cache.storage(), contents.tokens, index, {0, length}, length);
  }
  if (!layer) contents.sparse.set_has_written_anchors(false);
}

}  // namespace kvx
