#pragma once

#include <optional>

#include "bindings/call.h"
#include "kvx/cache.h"

namespace kvx::python {

// The tuple (k, v, causal, scale, mask, positions, softcap, sink_logits, return_lse, out).
class AttendArguments {
 public:
  AttendArguments(Call& call, const nb::tuple& given)
      : k_(call.optional_tensor("k", given[0])),
        v_(call.optional_tensor("v", given[1])),
        mask_(call.optional_tensor("mask", given[4])),
        positions_(call.optional_indices("positions", given[5])),
        sink_logits_(call.optional_tensor("sink_logits", given[7])),
        out_(call.optional_tensor("out", given[9])),
        options{.k = pointer(k_),
                .v = pointer(v_),
                .causal = call.flag("causal", given[2]),
                .scale = call.optional_number("scale", given[3]),
                .mask = pointer(mask_),
                .positions = pointer(positions_),
                .softcap = call.optional_number("softcap", given[6]),
                .sink_logits = pointer(sink_logits_),
                .return_lse = call.flag("return_lse", given[8]),
                .out = pointer(out_)} {}
  AttendArguments(const AttendArguments&) = delete;

 private:
  const std::optional<Tensor> k_, v_, mask_, positions_, sink_logits_, out_;

 public:
  const AttendOptions options;
};

inline nb::tuple to_python(Attention result) {
  return nb::make_tuple(Array{std::move(result.out)}, to_python(std::move(result.lse)));
}

}  // namespace kvx::python
