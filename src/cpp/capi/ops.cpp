#include "kvx/ops.h"

#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

Tensor operand(const Call& call, const char* name, const DLTensor* given) {
  return to_host_if_shared(call.tensor(name, given));
}

std::optional<Tensor> optional_operand(const Call& call, const char* name, const DLTensor* given) {
  return given ? std::optional(operand(call, name, given)) : std::nullopt;
}

std::vector<Tensor> operands(const Call& call, const char* name, const DLTensor* given,
                             int64_t count) {
  std::vector<Tensor> all;
  for (const DLTensor& own : call.list(name, given, count))
    all.push_back(operand(call, name, &own));
  return all;
}

}  // namespace

kvx_status kvx_ops_store(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                         const DLTensor* v_pool, const DLTensor* slots) {
  return Call::run(__func__, [&](const Call& call) {
    ops::store(operand(call, "k", k), operand(call, "v", v), operand(call, "k_pool", k_pool),
               operand(call, "v_pool", v_pool), operand(call, "slots", slots));
  });
}

kvx_status kvx_ops_copy_slots(const DLTensor* pools, int64_t count, const DLTensor* dst,
                              const DLTensor* src) {
  return Call::run(__func__, [&](const Call& call) {
    ops::copy_slots(operands(call, "pools", pools, count), operand(call, "dst", dst),
                    operand(call, "src", src));
  });
}

kvx_status kvx_ops_accept_drafts(const DLTensor* pools, int64_t count, const DLTensor* offsets,
                                 const DLTensor* indices, const DLTensor* lengths,
                                 const kvx_draft_options* options) {
  return Call::run(__func__, [&](const Call& call) {
    const kvx_draft_options own = options ? call.options("options", options) : kvx_draft_defaults();
    const auto rewinds = optional_operand(call, "rewinds", own.rewinds);
    const auto slot_remap = optional_operand(call, "slot_remap", own.slot_remap);
    const auto batch_slots = optional_operand(call, "batch_slots", own.batch_slots);
    const auto block_table = optional_operand(call, "block_table", own.block_table);
    ops::accept_drafts(operands(call, "pools", pools, count), operand(call, "offsets", offsets),
                       operand(call, "indices", indices), operand(call, "lengths", lengths),
                       {own.rewind, pointer(rewinds), pointer(slot_remap), pointer(batch_slots),
                        pointer(block_table), own.head_major != 0});
  });
}

kvx_status kvx_ops_paged_attention(const DLTensor* q, const DLTensor* k_pool,
                                   const DLTensor* v_pool, const DLTensor* block_table,
                                   const DLTensor* lengths, const DLTensor* out,
                                   const kvx_attend_options* options,
                                   const kvx_pool_options* pools) {
  return Call::run(__func__, [&](const Call& call) {
    AttendArguments given(call, q, out, options);
    given.move_to_host();
    const kvx_pool_options own = pools ? call.options("pools", pools) : kvx_pool_defaults();
    const auto key_scale = optional_operand(call, "key_scale", own.key_scale);
    const auto value_scale = optional_operand(call, "value_scale", own.value_scale);
    ops::paged_attention(given.queries, operand(call, "k_pool", k_pool),
                         operand(call, "v_pool", v_pool), operand(call, "block_table", block_table),
                         operand(call, "lengths", lengths), given.options,
                         {pointer(key_scale), pointer(value_scale),
                          own.window ? std::optional(own.window) : std::nullopt, own.sink_tokens});
  });
}

kvx_status kvx_ops_merge_attention(const DLTensor* outs, const DLTensor* lses, int64_t count,
                                   kvx_tensor** out, kvx_tensor** lse) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({out, lse}, [&] {
      const Attention merged = ops::merge_attention(operands(call, "outs", outs, count),
                                                    operands(call, "lses", lses, count));
      return tensors(merged.out, merged.lse);
    });
  });
}

kvx_status kvx_ops_rotate(const DLTensor* x, kvx_tensor** rotated) {
  return Call::run(__func__, [&](const Call& call) {
    call.give({rotated}, [&] { return tensors(ops::rotate(operand(call, "x", x))); });
  });
}
