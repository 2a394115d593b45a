// Reading and writing a sparse cache's importance and anchors.
#include <algorithm>
#include <cstring>

#include "backend/devices.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "base/numbers.h"
#include "cache/sparse/sparse_step.h"

namespace kvx {
namespace {

// It holds the cache's lock.
class SummaryCall {
 public:
  SummaryCall(const char* operation, core::SequenceState& sequence, std::optional<int64_t> layer)
      : lock_(sequence.enter(operation)),
        cache(*sequence.cache),
        contents(sequence.contents),
        checks{operation, cache.storage.device().id()} {
    for (int i = 0; i < std::ssize(cache.layout.layers); ++i) {
      if (!layer && cache.layout.layers[i].summaries.count > 0) layers.push_back(i);
    }
    if (layers.empty()) layers.push_back(cache.checked_layer(operation, layer.value_or(0)));
    core::check_summarized(operation, cache, layers[0]);
  }

  const LayerLayout& layout() const { return cache.layout.layers[layers[0]]; }
  LayerPlanes planes() const {
    cache.storage.manager().synchronize();
    return cache.storage.manager().planes(layers[0]);
  }
  int64_t tokens() const { return contents.lengths[layers[0]]; }
  int64_t full_blocks() const { return tokens() / cache.layout.block_size; }

  void check_range(int64_t start, int64_t stop, int64_t held, const char* unit) const {
    checks.range(start, stop, layers[0], held, unit);
  }

  // On the host, with any first axis before the `wanted` ones.
  Tensor given(const char* name, const Tensor& tensor, Tensor wanted) const {
    checks.numbers(name, tensor);
    wanted.shape[0] = tensor.ndim ? tensor.shape[0] : 0;
    checks.same_shape(name, tensor, wanted);
    return to_host(tensor);
  }

  void own(int64_t start, int64_t stop) {
    cache.own_blocks(checks.operation, contents, layout().group, start, stop);
  }

  void note_importance(int layer, int64_t start, int64_t stop) {
    if (cache.layout.sparse->anchor != Anchor::kDynamic) return;
    core::refresh_anchors(cache, contents, layer, start, stop, contents.lengths[layer]);
  }

  // Calls copy(memory, where the plane has them, where `floats` has, bytes) for runs of tokens.
  template <class Copy>
  void for_importance(int64_t start, const Tensor& floats, const Copy& copy) const {
    const LayerPlanes own = planes();
    std::byte* at = floats.bytes();
    contents.for_runs(
        layout().group, start, start + floats.shape[0], [&](int64_t slot, int64_t count) {
          const int64_t bytes = count * layout().importance_bytes();
          copy(own.keys.memory, own.summaries.importance + slot * own.keys.heads, at, bytes);
          at += bytes;
        });
  }

  Tensor read_importance(int64_t start, int64_t stop) const {
    const Tensor floats = allocate_host({nullptr, kFloat32, {stop - start, layout().keys.heads}});
    for_importance(start, floats, [](DLDevice memory, float* plane, std::byte* own, int64_t bytes) {
      get_device(memory).read_bytes(own, plane, bytes);
    });
    return floats;
  }

  // Between the anchors of the blocks from `start` on and row-major floats.
  void transfer_anchors(int64_t start, const Tensor& floats, bool stores) const {
    const auto [keys, _, own] = planes();
    const int64_t row_bytes = info(own.format).row_bytes(own.width);
    std::vector<std::byte> block(own.block_bytes);
    const DType dtype = info(own.format).code_type;
    float* row = reinterpret_cast<float*>(floats.bytes());
    for (int64_t i = 0; i < floats.shape[0]; ++i) {
      std::byte* const stored =
          own.anchors + contents.tables[layout().group][start + i] * own.block_bytes;
      if (!stores) get_device(keys.memory).read_bytes(block.data(), stored, own.block_bytes);
      for (int anchor = 0; anchor < own.count; ++anchor) {
        for (int head = 0; head < keys.heads; ++head, row += keys.dim) {
          std::byte* const codes = &block[(head * own.count + anchor) * row_bytes];
          stores ? host_device().narrow(codes, dtype, row, keys.dim)
                 : host_device().widen(row, codes, dtype, keys.dim);
        }
      }
      if (stores) get_device(keys.memory).write_bytes(stored, block.data(), own.block_bytes);
    }
  }

 private:
  const std::unique_lock<std::mutex> lock_;

 public:
  core::CacheState& cache;
  core::Contents& contents;
  const Checks checks;
  std::vector<int> layers;
};

Tensor as_floats(const Tensor& tensor) {
  Tensor like = tensor;
  like.dtype = kFloat32;
  const Tensor floats = allocate_host(like), compact = clone_host(tensor);
  for (int64_t i = 0; i < floats.size(); ++i) {
    reinterpret_cast<float*>(floats.bytes())[i] =
        load_number(compact.bytes() + i * compact.dtype.bytes(), compact.dtype);
  }
  return floats;
}

int64_t end_of(int64_t start, const Tensor& rows) {
  return std::min(start, INT64_MAX / 2) + std::min(rows.shape[0], INT64_MAX / 2);
}

void change_importance(const char* operation, core::SequenceState& sequence, int64_t layer,
                       int64_t start, const Tensor& given, bool adds) {
  SummaryCall call(operation, sequence, layer);
  const int heads = call.layout().keys.heads;
  const Tensor rows = call.given("importance", given, {nullptr, kFloat32, {0, heads}});
  const int64_t stop = end_of(start, rows);
  call.check_range(start, stop, call.tokens(), "tokens");
  const Tensor floats = as_floats(rows);
  if (adds) {
    const Tensor earlier = call.read_importance(start, stop);
    for (int64_t i = 0; i < floats.size(); ++i) {
      static_cast<float*>(floats.data)[i] += static_cast<const float*>(earlier.data)[i];
    }
  }
  call.own(start, stop);
  call.for_importance(start, floats,
                      [](DLDevice memory, float* plane, std::byte* given, int64_t bytes) {
                        get_device(memory).write_bytes(plane, given, bytes);
                      });
  call.note_importance(call.layers[0], start, stop);
}

}  // namespace

Tensor Sequence::read_importance(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  const SummaryCall call("read_importance", *state_, layer);
  const int64_t end = stop.value_or(call.tokens());
  call.check_range(start, end, call.tokens(), "tokens");
  return call.read_importance(start, end);
}

void Sequence::write_importance(int64_t layer, int64_t start, const Tensor& importance) {
  change_importance("write_importance", *state_, layer, start, importance, false);
}

void Sequence::add_importance(int64_t layer, int64_t start, const Tensor& importance) {
  change_importance("add_importance", *state_, layer, start, importance, true);
}

void Sequence::clear_importance(std::optional<int64_t> layer) {
  SummaryCall call("clear_importance", *state_, layer);
  call.own(0, call.contents.claimed);
  for (const int own : call.layers) {
    core::zero_importance(call.cache, call.contents, own, 0, call.contents.lengths[own]);
    call.note_importance(own, 0, call.contents.lengths[own]);
  }
}

Tensor Sequence::read_anchors(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  const SummaryCall call("read_anchors", *state_, layer);
  const int64_t end = stop.value_or(call.full_blocks());
  call.check_range(start, end, call.full_blocks(), "full blocks");
  const LayerLayout& layout = call.layout();
  const Tensor result =
      allocate_host({nullptr,
                     kFloat32,
                     {end - start, layout.summaries.count, layout.keys.heads, layout.keys.dim}});
  call.transfer_anchors(start, result, false);
  return result;
}

void Sequence::write_anchors(int64_t layer, int64_t start, const Tensor& anchors) {
  SummaryCall call("write_anchors", *state_, layer);
  const LayerLayout& layout = call.layout();
  const Tensor rows = call.given(
      "anchors", anchors,
      {nullptr, kFloat32, {0, layout.summaries.count, layout.keys.heads, layout.keys.dim}});
  const int64_t stop = end_of(start, rows), size = call.cache.layout.block_size;
  call.check_range(start, stop, call.full_blocks(), "full blocks");
  const Tensor floats = as_floats(rows);
  call.own(start * size, stop * size);
  call.transfer_anchors(start, floats, true);
  call.contents.has_written_anchors |= start < stop;
}

void Sequence::rebuild_anchors(std::optional<int64_t> layer) {
  SummaryCall call("rebuild_anchors", *state_, layer);
  // Otherwise every holder of a block has the anchors that this makes.
  if (call.contents.has_written_anchors) call.own(0, call.contents.claimed);
  for (const int own : call.layers) {
    const int64_t length = call.contents.lengths[own];
    core::refresh_anchors(call.cache, call.contents, own, 0, length, length);
  }
  if (!layer) call.contents.has_written_anchors = false;
}

std::optional<Tensor> Sequence::chosen_blocks(int64_t layer) const {
  const SummaryCall call("chosen_blocks", *state_, layer);
  const core::Choice& choice = call.contents.choices[layer];
  if (choice.lists == 0) return std::nullopt;
  const Tensor result = allocate_host({nullptr, kInt32, {choice.lists, choice.per_list()}});
  std::ranges::copy(choice.blocks, reinterpret_cast<int32_t*>(result.bytes()));
  return result;
}

}  // namespace kvx
