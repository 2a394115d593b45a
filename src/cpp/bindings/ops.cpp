#include "kvx/ops.h"

#include "bindings/attend_arguments.h"
#include "bindings/parts.h"

namespace kvx::python {

void bind_ops(nb::module_& module) {
  define<5>(module, "store", [](Object k, Object v, Object k_pool, Object v_pool, Object slots) {
    Call call("store");
    const Tensor keys = call.tensor("k", k), values = call.tensor("v", v);
    const Tensor key_pool = call.tensor("k_pool", k_pool),
                 value_pool = call.tensor("v_pool", v_pool);
    const Tensor targets = call.indices("slots", slots);
    call.run([&] { ops::store(keys, values, key_pool, value_pool, targets); });
  });
  define<3>(module, "copy_slots", [](Object pools, Object dst, Object src) {
    Call call("copy_slots");
    const std::vector<Tensor> tensors = call.tensors("pools", pools, false);
    const Tensor to = call.indices("dst", dst), from = call.indices("src", src);
    call.run([&] { ops::copy_slots(tensors, to, from); });
  });
  define<10>(module, "accept_drafts",
             [](Object pools, Object offsets, Object indices, Object lengths, Object rewind,
                Object rewinds, Object slot_remap, Object batch_slots, Object block_table,
                bool head_major) {
               Call call("accept_drafts");
               const std::vector<Tensor> tensors = call.tensors("pools", pools, false);
               const Tensor starts = call.indices("offsets", offsets),
                            chosen = call.indices("indices", indices);
               const Tensor held = call.indices("lengths", lengths);
               const auto own = call.optional_indices("rewinds", rewinds),
                          remap = call.optional_indices("slot_remap", slot_remap);
               const auto slots = call.optional_indices("batch_slots", batch_slots),
                          table = call.optional_indices("block_table", block_table);
               const ops::DraftOptions options{call.integer("rewind", rewind),
                                               pointer(own),
                                               pointer(remap),
                                               pointer(slots),
                                               pointer(table),
                                               head_major};
               call.run([&] { ops::accept_drafts(tensors, starts, chosen, held, options); });
             });
  define<10>(module, "paged_attention",
             [](Object q, Object k_pool, Object v_pool, Object block_table, Object lengths,
                nb::tuple options, Object key_scale, Object value_scale, Object window,
                Object sink_tokens) {
               Call call("paged_attention");
               const Tensor queries = call.tensor("q", q), keys = call.tensor("k_pool", k_pool),
                            values = call.tensor("v_pool", v_pool);
               const Tensor table = call.indices("block_table", block_table),
                            held = call.indices("lengths", lengths);
               const AttendArguments arguments(call, options);
               const auto key_scales = call.optional_tensor("key_scale", key_scale),
                          value_scales = call.optional_tensor("value_scale", value_scale);
               const ops::PoolOptions pools{pointer(key_scales), pointer(value_scales),
                                            call.optional_integer("window", window),
                                            call.integer("sink_tokens", sink_tokens)};
               return to_python(call.run([&] {
                 return ops::paged_attention(queries, keys, values, table, held, arguments.options,
                                             pools);
               }));
             });
  define<2>(module, "merge_attention", [](Object outs, Object lses) {
    Call call("merge_attention");
    const std::vector<Tensor> parts = call.tensors("outs", outs, true),
                              sums = call.tensors("lses", lses, true);
    return to_python(call.run([&] { return ops::merge_attention(parts, sums); }));
  });
  define<1>(module, "rotate", [](Object x) {
    Call call("rotate");
    const Tensor tensor = call.tensor("x", x);
    return Array{call.run([&] { return ops::rotate(tensor); })};
  });
}

}  // namespace kvx::python
