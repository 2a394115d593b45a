// Operations on the caller's own pools.
#include "kvx/ops.h"

#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "ops/pool_format.h"

namespace kvx::python {
namespace {

// Python has checked the names.
ops::PoolFormats pool_formats(Object key_format, Object value_format) {
  ops::PoolFormats formats;
  if (!key_format.is_none()) formats.keys = parse_format(nb::cast<std::string_view>(key_format));
  if (!value_format.is_none()) {
    formats.values = parse_format(nb::cast<std::string_view>(value_format));
  }
  return formats;
}

// A store writes the scales that are for each slot, and only reads static ones.
std::optional<Tensor> scales_of_store(Call& call, const char* name, Object value) {
  const std::optional<Tensor> scales = call.optional_tensor(name, value);
  if (scales && scales->ndim > 1) return call.tensor(name, value, Memory::kOwn);
  return scales;
}

void store(Object k, Object v, Object k_pool, Object v_pool, Object slots, Object key_format,
           Object value_format, Object key_scale, Object value_scale) {
  Call call("store");
  const auto pools = call.pools({{"k_pool", k_pool}, {"v_pool", v_pool}}, Memory::kOwn);
  const Tensor keys = call.tensor("k", k);
  const Tensor values = call.tensor("v", v);
  const Tensor targets = call.indices("slots", slots);
  const ops::PoolFormats formats = pool_formats(key_format, value_format);
  const auto key_scales = scales_of_store(call, "key_scale", key_scale);
  const auto value_scales = scales_of_store(call, "value_scale", value_scale);
  const ops::PoolScales scales{core::pointer_or_null(key_scales),
                               core::pointer_or_null(value_scales)};
  call.run([&] { ops::store(keys, values, pools[0], pools[1], targets, formats, scales); });
}

void copy_slots(Object pools, Object dst, Object src) {
  Call call("copy_slots");
  const std::vector<Tensor> pool_tensors = call.pools(call.entries("pools", pools), Memory::kOwn);
  const Tensor targets = call.indices("dst", dst);
  const Tensor sources = call.indices("src", src);
  call.run([&] { ops::copy_slots(pool_tensors, targets, sources); });
}

void accept_drafts(Object pools, Object offsets, Object indices, Object lengths, Object rewind,
                   Object rewinds, Object slot_remap, Object batch_slots, Object block_table,
                   bool head_major) {
  Call call("accept_drafts");
  const std::vector<Tensor> pool_tensors = call.pools(call.entries("pools", pools), Memory::kOwn);
  const Tensor starts = call.indices("offsets", offsets);
  const Tensor accepted = call.indices("indices", indices);
  const Tensor sequence_lengths = call.indices("lengths", lengths);
  const auto more_drafts = call.optional_indices("rewinds", rewinds);
  const auto sequence_rows = call.optional_indices("slot_remap", slot_remap);
  const auto rewind_rows = call.optional_indices("batch_slots", batch_slots);
  const auto table = call.optional_indices("block_table", block_table);
  const ops::DraftOptions options{.rewind = call.integer("rewind", rewind),
                                  .rewinds = core::pointer_or_null(more_drafts),
                                  .slot_remap = core::pointer_or_null(sequence_rows),
                                  .batch_slots = core::pointer_or_null(rewind_rows),
                                  .block_table = core::pointer_or_null(table),
                                  .head_major = head_major};
  call.run([&] { ops::accept_drafts(pool_tensors, starts, accepted, sequence_lengths, options); });
}

nb::tuple paged_attention(const AttendValues& options, Object q, Object k_pool, Object v_pool,
                          Object block_table, Object lengths, Object key_scale, Object value_scale,
                          Object window, Object sink_tokens, Object key_format, Object value_format,
                          std::string_view precision) {
  Call call("paged_attention");
  const auto both_pools =
      call.pools({{"k_pool", k_pool}, {"v_pool", v_pool}}, Memory::kAny, /*is_heavy=*/true);
  const Tensor queries = call.tensor("q", q);
  const Tensor table = call.indices("block_table", block_table);
  const Tensor sequence_lengths = call.indices("lengths", lengths);
  const AttendArguments arguments(call, options);
  const auto key_scales = call.optional_tensor("key_scale", key_scale);
  const auto value_scales = call.optional_tensor("value_scale", value_scale);
  const ops::PoolOptions pools{.key_scale = core::pointer_or_null(key_scales),
                               .value_scale = core::pointer_or_null(value_scales),
                               .window = call.optional_integer("window", window),
                               .sink_tokens = call.integer("sink_tokens", sink_tokens),
                               .formats = pool_formats(key_format, value_format),
                               .precision = parse_precision(precision)};
  return to_python(call.run([&] {
    return ops::paged_attention(queries, both_pools[0], both_pools[1], table, sequence_lengths,
                                arguments.options(), pools);
  }));
}

nb::tuple merge_attention(Object outs, Object lses) {
  Call call("merge_attention");
  const std::vector<Tensor> part_outs = call.tensor_list_or_stack("outs", outs, /*is_first=*/true);
  const std::vector<Tensor> part_lses = call.tensor_list_or_stack("lses", lses, /*is_first=*/false);
  return to_python(call.run([&] { return ops::merge_attention(part_outs, part_lses); }));
}

Array rotate_rows(Object x) {
  Call call("rotate");
  const Tensor tensor = call.pools({{"x", x}}, Memory::kAny)[0];
  return Array{call.run([&] { return ops::rotate(tensor); })};
}

// A compiler must know the size of paged_attention's result before the call runs.
int64_t dim_of_pool(std::string_view format_name, int64_t row_bytes, int64_t query_dim) {
  const Format format = parse_format(format_name);
  return ops::dim_of_rows(row_bytes / info(format).code_type.bytes(), format, query_dim);
}

}  // namespace

void bind_ops(nb::module_& module) {
  define(module, "store", store);
  define(module, "copy_slots", copy_slots);
  module.def("accept_drafts", accept_drafts, "pools"_a.none(), "offsets"_a.none(),
             "indices"_a.none(), "lengths"_a.none(), nb::kw_only(), "rewind"_a.none(),
             "rewinds"_a.none(), "slot_remap"_a.none(), "batch_slots"_a.none(),
             "block_table"_a.none(), "head_major"_a);
  define_attending(module, "paged_attention", paged_attention, "q"_a.none(), "k_pool"_a.none(),
                   "v_pool"_a.none(), "block_table"_a.none(), "lengths"_a.none(),
                   "key_scale"_a.none(), "value_scale"_a.none(), "window"_a.none(),
                   "sink_tokens"_a.none(), "key_format"_a.none(), "value_format"_a.none(),
                   "precision"_a, nb::kw_only());
  define(module, "merge_attention", merge_attention);
  define(module, "rotate", rotate_rows);
  module.def("dim_of_pool", dim_of_pool);
}

}  // namespace kvx::python
