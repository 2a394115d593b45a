// What the functions of kvx.jax become in a compiled program. XLA's threads run these, with no GIL.
#include <cstring>

#include "backend/checks.h"
#include "base/message.h"
#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "bindings/xla_call.h"
#include "cache/sparse/sparse_override.h"
#include "kvx/ops.h"

namespace kvx::python {
namespace {

// Also passes the handle on, by which XLA keeps the calls in order.
XlaTarget take_target(const XlaCall& call) {
  uint64_t number;
  const Tensor& handle = call.tensor("handle");
  const Tensor& next = call.tensor("next_handle");
  if (row_major_bytes(handle) != sizeof number || row_major_bytes(next) != sizeof number) {
    fail(call.operation(), ": the handle must come from kvx.jax.handle.");
  }
  std::memcpy(&number, handle.bytes(), sizeof number);
  std::memcpy(next.bytes(), &number, sizeof number);
  if (std::optional<XlaTarget> target = find_xla_target(number)) return *target;
  fail(call.operation(), ": the handle is stale, as its sequence or batch is gone. Keep a ",
       "reference to that for as long as you use the handle.");
}

std::vector<int64_t> integers_of(const XlaCall& call, const char* name) {
  std::vector<int64_t> values;
  Checks{call.operation(), kHost}.append_integers(name, call.tensor(name), values);
  return values;
}

std::optional<std::vector<int64_t>> counts_of(const XlaCall& call, const XlaTarget& target) {
  if (!call.find_tensor("counts")) return std::nullopt;
  if (std::holds_alternative<Sequence>(target)) {
    fail(call.operation(), ": counts is given, but the handle is a sequence's. Use a batch.");
  }
  return integers_of(call, "counts");
}

// A traced handle does not show its cache's options, so a call brings only what it changes.
SparseRule changed_rule(const XlaCall& call, const std::optional<SparseOptions>& of_cache) {
  SparseOptions options = of_cache.value_or(SparseOptions{});
  SparseRule& rule = options.rule;
  const std::pair<const char*, int64_t&> counts[] = {
      {"anchor_samples", options.anchor_samples},
      {"pick_tokens", rule.pick_tokens},
      {"init_tokens", rule.init_tokens},
      {"local_tokens", rule.local_tokens},
      {"layer_step", rule.layer_step},
      {"token_step", rule.token_step},
      {"layer_offset", rule.layer_offset},
  };
  for (const auto& [name, count] : counts) count = call.integer(name).value_or(count);
  rule.threshold = call.number("threshold").value_or(rule.threshold);
  if (const auto name = call.text("anchor")) {
    options.anchor = core::enum_named<Anchor>(core::kAnchorNames, *name);
  }
  if (const auto name = call.text("retrieval")) {
    rule.retrieval = core::enum_named<Retrieval>(core::kRetrievalNames, *name);
  }
  return core::checked_override(call.operation(), options, of_cache);
}

AttendOptions attend_options(const XlaCall& call) {
  AttendOptions options;
  for (const auto& option : kFlagOptions) {
    options.*option.member = call.integer(option.name).value_or(options.*option.member);
  }
  for (const auto& option : kNumberOptions) options.*option.member = call.number(option.name);
  for (const auto& option : core::kTensorOptions) {
    options.*option.member = call.find_tensor(option.name);
  }
  return options;
}

void append_for_xla(const XlaCall& call) {
  XlaTarget target = take_target(call);
  const int64_t layer = integers_of(call, "layer").at(0);
  const auto counts = counts_of(call, target);
  if (auto* const sequence = std::get_if<Sequence>(&target)) {
    sequence->append(layer, call.tensor("k"), call.tensor("v"));
  } else {
    std::get<Batch>(target).append(layer, call.tensor("k"), call.tensor("v"), counts);
  }
}

void attend_for_xla(const XlaCall& call) {
  XlaTarget target = take_target(call);
  const int64_t layer = integers_of(call, "layer").at(0);
  const auto counts = counts_of(call, target);
  AttendOptions options = attend_options(call);
  const std::optional<int64_t> is_sparse = call.integer("sparse");
  options.dense = is_sparse == 0;
  if (is_sparse == 1) {
    const auto sparse_of = [](const auto& own) { return core::layout_of(own).sparse; };
    options.sparse = changed_rule(call, std::visit(sparse_of, target));
  }
  if (auto* const sequence = std::get_if<Sequence>(&target)) {
    sequence->attend(layer, call.tensor("q"), options);
  } else {
    std::get<Batch>(target).attend(layer, call.tensor("q"), options, counts);
  }
}

void paged_attention_for_xla(const XlaCall& call) {
  ops::PoolOptions pools{.key_scale = call.find_tensor("key_scale"),
                         .value_scale = call.find_tensor("value_scale"),
                         .window = call.integer("window"),
                         .sink_tokens = call.integer("sink_tokens").value_or(0)};
  if (const auto name = call.text("key_format")) pools.formats.keys = parse_format(*name);
  if (const auto name = call.text("value_format")) pools.formats.values = parse_format(*name);
  if (const auto name = call.text("precision")) pools.precision = parse_precision(*name);
  ops::paged_attention(call.tensor("q"), call.tensor("k_pool"), call.tensor("v_pool"),
                       call.tensor("block_table"), call.tensor("lengths"), attend_options(call),
                       pools);
}

nb::dict xla_handlers() {
  nb::dict handlers;
  const auto add = [&](const char* name, xla::Error* (*handler)(xla::CallFrame*)) {
    handlers[name] = nb::capsule(reinterpret_cast<void*>(handler));
  };
  add("append",
      [](xla::CallFrame* frame) { return XlaCall::run("append", frame, append_for_xla); });
  add("attend",
      [](xla::CallFrame* frame) { return XlaCall::run("attend", frame, attend_for_xla); });
  add("paged_attention", [](xla::CallFrame* frame) {
    return XlaCall::run("paged_attention", frame, paged_attention_for_xla);
  });
  return handlers;
}

}  // namespace

void bind_xla(nb::module_& module) {
  bind_xla_targets(module);
  module.def("xla_handlers", xla_handlers);
}

}  // namespace kvx::python
