#include "cache/edit/row_reader.h"

#include <algorithm>

#include "backend/tensor_rows.h"

namespace kvx::core {

TransferJob transfer_job(const LayerPlanes& planes, const Codes& rows, Holding holding,
                         std::span<const Segment> segments) {
  const auto scales = [](const std::optional<Tensor>& tensor) {
    return tensor ? as_head_numbers(*tensor) : TensorRows{};
  };
  return {.keys = planes.keys,
          .values = planes.values,
          .k = as_rows(rows.keys),
          .v = as_rows(rows.values),
          .segments = segments,
          .raw = holding == Holding::kCodes,
          .k_scales = scales(rows.key_scales),
          .v_scales = scales(rows.value_scales)};
}

Codes RowReader::allocate(int64_t tokens, DType dtype) const {
  const auto allocate_side = [&](const RowLayout& rows) {
    return storage_.device().allocate({nullptr, dtype, {tokens, rows.heads, rows.dim}});
  };
  return {allocate_side(layout().keys), allocate_side(layout().values)};
}

void RowReader::gather(TokenRange range, const Codes& rows, Holding holding) const {
  KVCacheManager& manager = storage_.manager();
  const Segment segment = contents_.tokens.segment(layer_, range);
  manager.gather(transfer_job(manager.planes(layer_), rows, holding, {&segment, 1}));
  manager.deliver();
}

void RowReader::gather_values(TokenRange range, const Tensor& values) const {
  KVCacheManager& manager = storage_.manager();
  const Segment segment = contents_.tokens.segment(layer_, range);
  const LayerPlanes planes = manager.planes(layer_);
  manager.gather({.keys = planes.keys,
                  .values = planes.values,
                  .v = as_rows(values),
                  .segments = {&segment, 1}});
  manager.deliver();
}

void RowReader::gather_exact_copies(TokenRange range, const Codes& rows) const {
  if (!layout().has_exact_copy) return;
  const ExactCopy& copy = contents_.exact[layer_];
  const int64_t first_end = std::min(range.end, copy.first_end());
  const Segment first{.blocks = copy.slots().data(),
                      .end = first_end,
                      .count = std::max<int64_t>(first_end - range.begin, 0),
                      .batch = 0,
                      .first = 0};
  const int64_t latest_begin = std::max(range.begin, copy.latest_begin());
  const int64_t latest_end = std::max(range.end, latest_begin);
  const Segment latest{.blocks = copy.slots().data(),
                       .end = copy.first_end() + latest_end - copy.latest_begin(),
                       .count = latest_end - latest_begin,
                       .batch = 0,
                       .first = latest_begin - range.begin};
  const Segment segments[] = {first, latest};
  exact_.manager(layer_).gather(
      transfer_job(exact_.planes(layer_), rows, Holding::kValues, segments));
  exact_.manager(layer_).deliver();
}

}  // namespace kvx::core
