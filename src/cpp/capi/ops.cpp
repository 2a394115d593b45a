// Operations on the caller's own pools.
#include "kvx/ops.h"

#include "capi/attend_arguments.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

// On a device that shares the host's memory, the host runs these operations.
Tensor operand(const Call& call, const char* name, const DLTensor* given) {
  return to_host_if_shared(call.tensor(name, given));
}

std::optional<Tensor> optional_operand(const Call& call, const char* name, const DLTensor* given) {
  if (!given) return std::nullopt;
  return operand(call, name, given);
}

std::vector<Tensor> operands(const Call& call, const char* name, const DLTensor* given,
                             int64_t count) {
  std::vector<Tensor> all;
  for (const DLTensor& entry : call.list(name, given, count)) {
    all.push_back(operand(call, name, &entry));
  }
  return all;
}

ops::PoolFormats pool_formats(const char* key_format, const char* value_format) {
  ops::PoolFormats formats;
  if (key_format) formats.keys = parse_format(key_format);
  if (value_format) formats.values = parse_format(value_format);
  return formats;
}

}  // namespace

kvx_status kvx_ops_store(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                         const DLTensor* v_pool, const DLTensor* slots) {
  return Call::run(__func__, [&](const Call& call) {
    ops::store(operand(call, "k", k), operand(call, "v", v), operand(call, "k_pool", k_pool),
               operand(call, "v_pool", v_pool), operand(call, "slots", slots));
  });
}

kvx_status kvx_ops_store_as(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                            const DLTensor* v_pool, const DLTensor* slots, const char* key_format,
                            const char* value_format) {
  return Call::run(__func__, [&](const Call& call) {
    ops::store(operand(call, "k", k), operand(call, "v", v), operand(call, "k_pool", k_pool),
               operand(call, "v_pool", v_pool), operand(call, "slots", slots),
               pool_formats(key_format, value_format));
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
    const kvx_draft_options fields =
        call.optional_options("options", options, kvx_draft_defaults());
    const auto rewinds = optional_operand(call, "rewinds", fields.rewinds);
    const auto slot_remap = optional_operand(call, "slot_remap", fields.slot_remap);
    const auto batch_slots = optional_operand(call, "batch_slots", fields.batch_slots);
    const auto block_table = optional_operand(call, "block_table", fields.block_table);
    const ops::DraftOptions drafts{.rewind = fields.rewind,
                                   .rewinds = core::pointer_or_null(rewinds),
                                   .slot_remap = core::pointer_or_null(slot_remap),
                                   .batch_slots = core::pointer_or_null(batch_slots),
                                   .block_table = core::pointer_or_null(block_table),
                                   .head_major = fields.head_major != 0};
    ops::accept_drafts(operands(call, "pools", pools, count), operand(call, "offsets", offsets),
                       operand(call, "indices", indices), operand(call, "lengths", lengths),
                       drafts);
  });
}

kvx_status kvx_ops_paged_attention(const DLTensor* q, const DLTensor* k_pool,
                                   const DLTensor* v_pool, const DLTensor* block_table,
                                   const DLTensor* lengths, const DLTensor* out,
                                   const kvx_attend_options* options,
                                   const kvx_pool_options* pools) {
  return Call::run(__func__, [&](const Call& call) {
    AttendArguments arguments(call, q, out, options);
    arguments.move_shared_tensors_to_host();
    const kvx_pool_options fields = call.optional_options("pools", pools, kvx_pool_defaults());
    const auto key_scale = optional_operand(call, "key_scale", fields.key_scale);
    const auto value_scale = optional_operand(call, "value_scale", fields.value_scale);
    const ops::PoolOptions pool_options{
        .key_scale = core::pointer_or_null(key_scale),
        .value_scale = core::pointer_or_null(value_scale),
        .window = unless(fields.window, 0),
        .sink_tokens = fields.sink_tokens,
        .formats = pool_formats(fields.key_format, fields.value_format),
        .alibi_from_mask = fields.alibi_from_mask != 0,
        .precision = fields.precision ? parse_precision(fields.precision) : Precision::kExact};
    ops::paged_attention(arguments.queries(), operand(call, "k_pool", k_pool),
                         operand(call, "v_pool", v_pool), operand(call, "block_table", block_table),
                         operand(call, "lengths", lengths), arguments.options(), pool_options);
  });
}

kvx_status kvx_ops_merge_attention(const DLTensor* outs, const DLTensor* lses, int64_t count,
                                   kvx_tensor** out, kvx_tensor** lse) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({out, lse}, [&] {
      const Attention merged = ops::merge_attention(operands(call, "outs", outs, count),
                                                    operands(call, "lses", lses, count));
      return tensor_list(merged.out, merged.lse);
    });
  });
}

kvx_status kvx_ops_rotate(const DLTensor* x, kvx_tensor** rotated) {
  return Call::run(__func__, [&](const Call& call) {
    call.return_tensors({rotated}, [&] { return tensor_list(ops::rotate(operand(call, "x", x))); });
  });
}
