// Plans, for CUDA graphs.
#include "bindings/attend_arguments.h"
#include "bindings/parts.h"
#include "kvx/cuda.h"

namespace kvx::python {
namespace {

// A Plan does not tell its device, which each call needs to find its stream.
struct PlanOnDevice {
  Plan plan;
  DLDevice device;
};

PlanOptions plan_options(const Call& call, Object query_heads, Object max_tokens, Object queries) {
  return {.query_heads = call.integer("query_heads", query_heads),
          .max_tokens = call.integer("max_tokens", max_tokens),
          .queries = call.integer("queries", queries)};
}

std::optional<std::string> why_no_plan(Batch& batch, Object query_heads, Object max_tokens,
                                       Object queries) {
  const Call call("supports");
  const PlanOptions options = plan_options(call, query_heads, max_tokens, queries);
  return call.run([&] { return Plan::unsupported(batch, options); });
}

int64_t workspace_bytes(Batch& batch, Object query_heads, Object max_tokens, Object queries) {
  const Call call("workspace_bytes");
  const PlanOptions options = plan_options(call, query_heads, max_tokens, queries);
  return call.run([&] { return Plan::workspace_bytes(batch, options); });
}

void make_plan(PlanOnDevice* self, Batch& batch, Object query_heads, Object max_tokens,
               Object queries, Object workspace) {
  Call call("plan", device_of(batch));
  const PlanOptions options = plan_options(call, query_heads, max_tokens, queries);
  const std::optional<Tensor> memory = call.optional_tensor("workspace", workspace, Memory::kOwn);
  Plan plan = call.run([&] { return Plan(batch, options, core::pointer_or_null(memory)); });
  new (self) PlanOnDevice{std::move(plan), device_of(batch)};
}

void advance_plan(PlanOnDevice& self) {
  Call("advance", self.device).run([&] { self.plan.advance(); });
}

void run_plan(const AttendValues& options, PlanOnDevice& self, Object layer, Object q) {
  Call call("run", self.device);
  const int64_t layer_index = call.integer("layer", layer);
  // A graph that is replayed reads the same addresses again, so no copy can stand in for an input.
  const Tensor queries = call.tensor("q", q, Memory::kOwn);
  const AttendArguments arguments(call, options, std::nullopt, Memory::kOwn);
  call.run([&] { self.plan.run(layer_index, queries, arguments.options()); });
}

}  // namespace

void bind_plan(nb::module_& module) {
  define(module, "why_no_plan", why_no_plan);
  define(module, "workspace_bytes", workspace_bytes);

  nb::class_<PlanOnDevice> type(module, "Plan");
  destroy_without_gil(type);
  define(type, "__init__", make_plan);
  type.def("advance", advance_plan);
  define_attending(type, "run", run_plan, "layer"_a.none(), "q"_a.none(), nb::kw_only());
}

}  // namespace kvx::python
