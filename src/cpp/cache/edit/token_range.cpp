// The calls that read and overwrite a range of a layer's tokens, as values or as codes.
#include <array>

#include "backend/checks.h"
#include "backend/planes.h"
#include "base/message.h"
#include "cache/edit/row_reader.h"
#include "cache/handles.h"
#include "cache/private_api.h"
#include "cache/sparse/summaries.h"
#include "cache/state.h"
#include "kvx/cache.h"

namespace kvx {
namespace {

using core::Holding;
using core::TokenRange;

constexpr const char* kCodeNames[] = {"keys", "values", "key_scales", "value_scales"};

// Lists the tensors in the order of those names, with null for an absent one.
std::array<Tensor*, 4> tensors_of(Codes& codes) {
  return {&codes.keys, &codes.values, codes.key_scales ? &*codes.key_scales : nullptr,
          codes.value_scales ? &*codes.value_scales : nullptr};
}

// One such call. It holds the cache's lock.
class RangeAccess {
 public:
  RangeAccess(const char* operation, core::SequenceState& sequence, int64_t layer)
      : lock_(sequence.enter(operation)),
        cache_(sequence.cache()),
        contents_(sequence.contents()),
        manager_(cache_.storage().manager()),
        checks_{operation, cache_.device().id()},
        layer_(cache_.checked_layer(operation, layer)),
        layout_(cache_.layout().layers[layer_]),
        reader_(cache_.storage(), cache_.exact(), contents_, layer_) {}

  KeysValues read(int64_t start, std::optional<int64_t> stop, DType dtype, bool exact) {
    const TokenRange range = checked_range(start, stop);
    if (!plain_format(dtype)) {
      fail<TypeError>("read: dtype is ", dtype.name(),
                      " but must be float32, float16 or bfloat16.");
    }
    const Codes result = reader_.allocate(range.size(), dtype);
    reader_.gather(range, result, Holding::kValues);
    if (exact) reader_.gather_exact_copies(range, result);
    return {result.keys, result.values};
  }

  Tensor read_values(int64_t start, DType dtype) {
    const TokenRange range = checked_range(start, std::nullopt);
    const Tensor shape(nullptr, dtype, {range.size(), layout_.values.heads, layout_.values.dim});
    const Tensor values = cache_.device().allocate(shape);
    reader_.gather_values(range, values);
    return values;
  }

  Codes read_codes(int64_t start, std::optional<int64_t> stop) {
    check_has_own_codes();
    const TokenRange range = checked_range(start, stop);
    Codes result = code_shapes(layout_, range.size());
    for (Tensor* tensor : tensors_of(result)) {
      if (tensor) *tensor = cache_.device().allocate(*tensor);
    }
    reader_.gather(range, result, Holding::kCodes);
    return result;
  }

  void write(int64_t start, const Tensor& k, const Tensor& v) {
    checks_.floats("k", k);
    checks_.floats("v", v);
    checks_.token_shape("k", k, layer_, {}, layout_.keys.heads, layout_.keys.dim);
    checks_.same_shape("v", v, {nullptr, v.dtype, {k.shape[0], k.shape[1], layout_.values.dim}});
    store(start, {k, v}, Holding::kValues);
  }

  void write_codes(int64_t start, Codes codes) {
    check_has_own_codes();
    Codes shapes = code_shapes(layout_, codes.keys.ndim ? codes.keys.shape[0] : 0);
    for (size_t i = 0; i < std::size(kCodeNames); ++i) {
      check_codes(kCodeNames[i], tensors_of(codes)[i], tensors_of(shapes)[i]);
    }
    store(start, std::move(codes), Holding::kCodes);
  }

 private:
  TokenRange checked_range(int64_t start, std::optional<int64_t> stop) const {
    const int64_t length = contents_.tokens.length(layer_);
    const TokenRange range{start, stop.value_or(length)};
    checks_.range(range.begin, range.end, layer_, length, "tokens");
    contents_.tokens.check_held(checks_.operation, layout_.layer_group, range);
    return range;
  }

  void check_codes(const char* name, const Tensor* given, const Tensor* wanted) const {
    if (!given && !wanted) return;
    if (!given || !wanted) {
      fail("write_codes: ", name, given ? " is given" : " is missing", ", but layer ", layer_,
           " has ", given ? "no" : "a", " scale for each token. Pass what read_codes returns.");
    }
    checks_.reachable(name, *given);
    // Some frameworks can pass fp8 only as bytes.
    const bool is_fp8_as_bytes = given->dtype == kUInt8 && wanted->dtype == kFloat8;
    if (given->dtype != wanted->dtype && !is_fp8_as_bytes) {
      fail<TypeError>("write_codes: ", name, " is ", given->dtype.name(), " but layer ", layer_,
                      " stores ", wanted->dtype.name(), ". Use write for values.");
    }
    checks_.same_shape(name, *given, *wanted);
  }

  // The bytes of a centred row lie among its neighbours', and mean nothing without their centre.
  void check_has_own_codes() const {
    if (!layout_.is_centred()) return;
    fail(checks_.operation, ": layer ", layer_,
         " is stored as kv4, whose tokens have no codes of their own.",
         " Use read and write for the values, or fork and save to copy the bytes.");
  }

  void store(int64_t start, Codes rows, Holding holding) {
    const TokenRange range = checked_range(start, core::end_of_rows(start, rows.keys));
    for (Tensor* source : tensors_of(rows)) {
      if (source) *source = cache_.storage().copy_if_in_planes(layer_, *source).value_or(*source);
    }
    core::PagedTokens& tokens = contents_.tokens;
    cache_.pager().unshare(checks_.operation, tokens, layout_.layer_group, range);
    const Segment segment = tokens.segment(layer_, range);
    manager_.store(core::transfer_job(manager_.planes(layer_), rows, holding, {&segment, 1}));
    if (!range.empty()) contents_.history.note_write(range.begin);
    cache_.exact().forget(contents_.exact, layer_, range);
    core::refresh_anchors(cache_.storage(), tokens, layer_, range, tokens.length(layer_));
    cache_.settle_memory();
  }

  const std::unique_lock<std::mutex> lock_;
  core::CacheState& cache_;
  core::Contents& contents_;
  KVCacheManager& manager_;
  const Checks checks_;
  const int layer_;
  const LayerLayout& layout_;
  const core::RowReader reader_;
};

}  // namespace

KeysValues Sequence::read(int64_t layer, int64_t start, std::optional<int64_t> stop, DType dtype,
                          bool exact) const {
  return RangeAccess("read", *state_, layer).read(start, stop, dtype, exact);
}

Tensor core::read_values(const Sequence& sequence, int64_t layer, int64_t start, DType dtype) {
  return RangeAccess("read", state_of(sequence), layer).read_values(start, dtype);
}

Codes Sequence::read_codes(int64_t layer, int64_t start, std::optional<int64_t> stop) const {
  return RangeAccess("read_codes", *state_, layer).read_codes(start, stop);
}

void Sequence::write(int64_t layer, int64_t start, const Tensor& k, const Tensor& v) {
  RangeAccess("write", *state_, layer).write(start, k, v);
}

void Sequence::write_codes(int64_t layer, int64_t start, const Codes& codes) {
  RangeAccess("write_codes", *state_, layer).write_codes(start, codes);
}

}  // namespace kvx
