// Reading and overwriting a range of a layer's tokens, as values or as codes.
#include <algorithm>

#include "backend/checks.h"
#include "backend/planes.h"
#include "base/message.h"
#include "cache/sparse/sparse_step.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {
namespace {

// It holds the cache's lock.
class TokenRange {
 public:
  TokenRange(const char* operation, core::SequenceState& sequence, int64_t layer)
      : lock_(sequence.enter(operation)),
        cache_(*sequence.cache),
        contents_(sequence.contents),
        manager_(cache_.storage.manager()),
        checks_{operation, cache_.storage.device().id()},
        layer_(cache_.checked_layer(operation, layer)),
        layout_(cache_.layout.layers[layer_]) {}

  KeysValues read(int64_t start, std::optional<int64_t> stop, DType dtype, bool exact) {
    select(start, stop);
    if (!plain_format(dtype)) {
      fail<TypeError>("read: dtype is ", dtype.name(),
                      " but must be float32, float16 or bfloat16.");
    }
    const auto rows = [&](const RowLayout& pool) {
      return allocate({nullptr, dtype, {stop_ - start_, pool.heads, pool.dim}});
    };
    const Codes result{rows(layout_.keys), rows(layout_.values)};
    gather(result, false);
    if (exact && layout_.has_exact_copy) gather_exact(result);
    return {result.keys, result.values};
  }

  Codes read_codes(int64_t start, std::optional<int64_t> stop) {
    select(start, stop);
    Codes result = code_shapes(layout_, stop_ - start_);
    for (Tensor* tensor : parts(result)) {
      if (tensor) *tensor = allocate(*tensor);
    }
    gather(result, true);
    return result;
  }

  void write(int64_t start, const Tensor& k, const Tensor& v) {
    checks_.floats("k", k);
    checks_.floats("v", v);
    checks_.token_shape("k", k, layer_, {}, layout_.keys.heads, layout_.keys.dim);
    checks_.same_shape("v", v, {nullptr, v.dtype, {k.shape[0], k.shape[1], layout_.values.dim}});
    store(start, {k, v}, false);
  }

  void write_codes(int64_t start, Codes codes) {
    Codes wanted = code_shapes(layout_, codes.keys.ndim ? codes.keys.shape[0] : 0);
    const char* const names[] = {"keys", "values", "key_scales", "value_scales"};
    for (int i = 0; i < 4; ++i) {
      const Tensor *given = parts(codes)[i], *shape = parts(wanted)[i];
      if (!given != !shape) {
        fail("write_codes: ", names[i], given ? " is given" : " is missing", ", but layer ", layer_,
             " has ", given ? "no" : "a", " scale for each token. Pass what read_codes returns.");
      }
      if (!given) continue;
      checks_.reachable(names[i], *given);
      if (given->dtype != shape->dtype && !(given->dtype == kUInt8 && shape->dtype == kFloat8)) {
        fail<TypeError>("write_codes: ", names[i], " is ", given->dtype.name(), " but layer ",
                        layer_, " stores ", shape->dtype.name(), ". Use write for values.");
      }
      checks_.same_shape(names[i], *given, *shape);
    }
    store(start, std::move(codes), true);
  }

 private:
  static std::array<Tensor*, 4> parts(Codes& codes) {
    return {&codes.keys, &codes.values, codes.key_scales ? &*codes.key_scales : nullptr,
            codes.value_scales ? &*codes.value_scales : nullptr};
  }

  Tensor allocate(Tensor like) const { return cache_.storage.device().allocate(like); }

  void select(int64_t start, std::optional<int64_t> stop) {
    const int64_t length = contents_.lengths[layer_];
    start_ = start;
    stop_ = stop.value_or(length);
    checks_.range(start_, stop_, layer_, length, "tokens");
    contents_.check_held(checks_.operation, layout_.group, start_, stop_);
  }

  TransferJob job(const Codes& rows, bool raw, const Segment& segment) const {
    const auto [keys, values, _] = manager_.planes(layer_);
    const auto scales = [](const std::optional<Tensor>& tensor) {
      return tensor ? as_head_numbers(*tensor) : TensorRows{};
    };
    return {keys,          values, as_rows(rows.keys),      as_rows(rows.values),
            {&segment, 1}, raw,    scales(rows.key_scales), scales(rows.value_scales)};
  }

  void gather(const Codes& rows, bool raw) {
    const Segment segment = contents_.segment(layout_.group, start_, stop_);
    manager_.gather(job(rows, raw, segment));
    manager_.deliver();
  }

  void gather_exact(const Codes& rows) {
    const core::ExactCopy& copy = contents_.exact[layer_];
    const int64_t head_end = std::min(stop_, copy.head), first = std::max(start_, copy.from);
    const int64_t stop = std::max(stop_, first);
    const Segment segments[] = {
        {copy.slots.data(), head_end, std::max<int64_t>(head_end - start_, 0), 0, 0},
        {copy.slots.data(), copy.head + stop - copy.from, stop - first, 0, first - start_}};
    KVCacheManager& manager = cache_.exact.storage(layer_).manager();
    const LayerPlanes pools = manager.planes(0);
    manager.gather({pools.keys, pools.values, as_rows(rows.keys), as_rows(rows.values), segments});
    manager.deliver();
  }

  void store(int64_t start, Codes rows, bool raw) {
    select(start, std::min(start, INT64_MAX / 2) + std::min(rows.keys.shape[0], INT64_MAX / 2));
    for (Tensor* source : parts(rows)) {
      if (source) *source = cache_.storage.copy_if_in_planes(layer_, *source).value_or(*source);
    }
    const int group = layout_.group;
    const int64_t end = contents_.place(group, stop_), begin = end - (stop_ - start_);
    cache_.own_blocks(checks_.operation, contents_, group, begin, end);
    const Segment segment = contents_.segment(group, start_, stop_);
    manager_.store(job(rows, raw, segment));
    if (start_ < stop_) contents_.note_edit(start_);
    if (layout_.has_exact_copy) cache_.exact.forget(layer_, contents_.exact[layer_], start_, stop_);
    core::refresh_anchors(cache_, contents_, layer_, start_, stop_, contents_.lengths[layer_]);
  }

  const std::unique_lock<std::mutex> lock_;
  core::CacheState& cache_;
  core::Contents& contents_;
  KVCacheManager& manager_;
  const Checks checks_;
  const int layer_;
  const LayerLayout& layout_;
  int64_t start_ = 0, stop_ = 0;
};

}  // namespace

KeysValues Sequence::read(int64_t layer, int64_t start, std::optional<int64_t> stop, DType dtype,
                          bool exact) const {
  return TokenRange("read", *state_, layer).read(start, stop, dtype, exact);
}

Codes Sequence::read_codes(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  return TokenRange("read_codes", *state_, layer).read_codes(start, stop);
}

void Sequence::write(int64_t layer, int64_t start, const Tensor& k, const Tensor& v) {
  TokenRange("write", *state_, layer).write(start, k, v);
}

void Sequence::write_codes(int64_t layer, int64_t start, const Codes& codes) {
  TokenRange("write_codes", *state_, layer).write_codes(start, codes);
}

}  // namespace kvx
