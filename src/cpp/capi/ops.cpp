// Operations on the caller's own pools.
#include "kvx/ops.h"

#include "capi/attend_arguments.h"
#include "capi/call.h"

using namespace kvx;
using namespace kvx::capi;

namespace {

// The host reads indices where they are, on a device that shares its memory.
Tensor take_indices(const Call& call, const char* name, const DLTensor* given) {
  return to_host_if_shared(call.tensor(name, given));
}

std::optional<Tensor> optional_indices(const Call& call, const char* name, const DLTensor* given) {
  if (!given) return std::nullopt;
  return take_indices(call, name, given);
}

// The other tensors of an operation, as the device that runs it takes them. In a host's command
// buffer they may not be computed yet, so the host never takes them then.
class Operands {
 public:
  explicit Operands(const Call& call, bool stay = false)
      : call_(call), stay_(stay || current_no_wait()) {}

  bool stay() const { return stay_; }

  Tensor operator()(const char* name, const DLTensor* given) const {
    const Tensor tensor = call_.tensor(name, given);
    return stay_ ? tensor : to_host_if_shared(tensor);
  }

  std::optional<Tensor> optional(const char* name, const DLTensor* given) const {
    if (!given) return std::nullopt;
    return (*this)(name, given);
  }

  std::vector<Tensor> list(const char* name, const DLTensor* given, int64_t count) const {
    std::vector<Tensor> all;
    for (const DLTensor& entry : call_.list(name, given, count))
      all.push_back((*this)(name, &entry));
    return all;
  }

 private:
  const Call& call_;
  const bool stay_;
};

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
    const Operands operand(call);
    ops::store(operand("k", k), operand("v", v), operand("k_pool", k_pool),
               operand("v_pool", v_pool), take_indices(call, "slots", slots));
  });
}

kvx_status kvx_ops_store_as(const DLTensor* k, const DLTensor* v, const DLTensor* k_pool,
                            const DLTensor* v_pool, const DLTensor* slots, const char* key_format,
                            const char* value_format, const DLTensor* key_scale,
                            const DLTensor* value_scale) {
  return Call::run(__func__, [&](const Call& call) {
    const Operands operand(call);
    const auto key_scales = operand.optional("key_scale", key_scale);
    const auto value_scales = operand.optional("value_scale", value_scale);
    ops::store(operand("k", k), operand("v", v), operand("k_pool", k_pool),
               operand("v_pool", v_pool), take_indices(call, "slots", slots),
               pool_formats(key_format, value_format),
               {core::pointer_or_null(key_scales), core::pointer_or_null(value_scales)});
  });
}

kvx_status kvx_ops_copy_slots(const DLTensor* pools, int64_t count, const DLTensor* dst,
                              const DLTensor* src) {
  return Call::run(__func__, [&](const Call& call) {
    const Operands operand(call);
    ops::copy_slots(operand.list("pools", pools, count), take_indices(call, "dst", dst),
                    take_indices(call, "src", src));
  });
}

kvx_status kvx_ops_accept_drafts(const DLTensor* pools, int64_t count, const DLTensor* offsets,
                                 const DLTensor* indices, const DLTensor* lengths,
                                 const kvx_draft_options* options) {
  return Call::run(__func__, [&](const Call& call) {
    const Operands operand(call);
    const kvx_draft_options fields =
        call.optional_options("options", options, kvx_draft_defaults());
    const auto rewinds = optional_indices(call, "rewinds", fields.rewinds);
    const auto slot_remap = optional_indices(call, "slot_remap", fields.slot_remap);
    const auto batch_slots = optional_indices(call, "batch_slots", fields.batch_slots);
    const auto block_table = optional_indices(call, "block_table", fields.block_table);
    const ops::DraftOptions drafts{.rewind = fields.rewind,
                                   .rewinds = core::pointer_or_null(rewinds),
                                   .slot_remap = core::pointer_or_null(slot_remap),
                                   .batch_slots = core::pointer_or_null(batch_slots),
                                   .block_table = core::pointer_or_null(block_table),
                                   .head_major = fields.head_major != 0};
    ops::accept_drafts(operand.list("pools", pools, count), take_indices(call, "offsets", offsets),
                       take_indices(call, "indices", indices),
                       take_indices(call, "lengths", lengths), drafts);
  });
}

kvx_status kvx_ops_paged_attention(const DLTensor* q, const DLTensor* k_pool,
                                   const DLTensor* v_pool, const DLTensor* block_table,
                                   const DLTensor* lengths, const DLTensor* out,
                                   const kvx_attend_options* options,
                                   const kvx_pool_options* pools) {
  return Call::run(__func__, [&](const Call& call) {
    AttendArguments arguments(call, q, out, options);
    const Tensor both_pools[] = {call.tensor("k_pool", k_pool), call.tensor("v_pool", v_pool)};
    const Operands operand(call, are_on_shared_gpu(both_pools));
    arguments.move_shared_tensors_to_host(/*only_indices=*/operand.stay());
    const kvx_pool_options fields = call.optional_options("pools", pools, kvx_pool_defaults());
    const auto key_scale = operand.optional("key_scale", fields.key_scale);
    const auto value_scale = operand.optional("value_scale", fields.value_scale);
    const ops::PoolOptions pool_options{
        .key_scale = core::pointer_or_null(key_scale),
        .value_scale = core::pointer_or_null(value_scale),
        .window = unless(fields.window, 0),
        .sink_tokens = fields.sink_tokens,
        .formats = pool_formats(fields.key_format, fields.value_format),
        .alibi_from_mask = fields.alibi_from_mask != 0,
        .precision = fields.precision ? parse_precision(fields.precision) : Precision::kExact};
    ops::paged_attention(arguments.queries(), operand("k_pool", k_pool), operand("v_pool", v_pool),
                         take_indices(call, "block_table", block_table),
                         take_indices(call, "lengths", lengths), arguments.options(), pool_options);
  });
}

kvx_status kvx_ops_merge_attention(const DLTensor* outs, const DLTensor* lses, int64_t count,
                                   kvx_tensor** out, kvx_tensor** lse) {
  return Call::run(__func__, [&](const Call& call) {
    const Operands operand(call);
    call.return_tensors({out, lse}, [&] {
      const Attention merged = ops::merge_attention(operand.list("outs", outs, count),
                                                    operand.list("lses", lses, count));
      return tensor_list(merged.out, merged.lse);
    });
  });
}

kvx_status kvx_ops_rotate(const DLTensor* x, kvx_tensor** rotated) {
  return Call::run(__func__, [&](const Call& call) {
    const Operands operand(call);
    call.return_tensors({rotated}, [&] { return tensor_list(ops::rotate(operand("x", x))); });
  });
}
