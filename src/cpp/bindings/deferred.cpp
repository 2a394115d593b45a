// Deferred steps: Python makes them, and the MLX primitive runs them through mlx_table.h.
#include <cstdio>

#include "base/host_tensor.h"
#include "base/message.h"
#include "bindings/mlx_table.h"
#include "bindings/parts.h"
#include "cache/attend/tensor_options.h"
#include "cache/queue/deferred_step.h"

namespace kvx::python {
namespace {

// Python's objects only hold these, as MLX's threads drop them without the GIL.
struct ChainHandle {
  std::shared_ptr<core::DeferredChain> chain = std::make_shared<core::DeferredChain>();
};
struct StepHandle {
  std::shared_ptr<core::DeferredStep> step;
};

class TableEncoder final : public Encoder {
 public:
  explicit TableEncoder(const kvx_mlx_encoder& mlx) : mlx_(mlx) {}

  void set_pipeline(void* pipeline) override { check(mlx_.set_pipeline(mlx_.context, pipeline)); }
  void set_bytes(std::span<const std::byte> bytes, int index) override {
    check(mlx_.set_bytes(mlx_.context, bytes.data(), bytes.size(), index));
  }
  void set_buffer(void* buffer, int64_t offset, int index) override {
    check(mlx_.set_buffer(mlx_.context, buffer, offset, index));
  }
  void dispatch(std::array<int64_t, 3> threadgroups, int threads) override {
    check(mlx_.dispatch(mlx_.context, threadgroups.data(), threads));
  }
  void barrier() override { check(mlx_.barrier(mlx_.context)); }

 private:
  static void check(const char* failure) {
    if (failure) fail<DeviceError>(failure);
  }

  const kvx_mlx_encoder& mlx_;
};

std::optional<Tensor> from_table(const kvx_mlx_tensor& given, DLDevice device) {
  if (!given.is_given) return std::nullopt;
  Tensor tensor;
  tensor.data = given.data;
  tensor.byte_offset = given.byte_offset;
  tensor.device = device;
  tensor.dtype = {static_cast<uint8_t>(given.dtype_code), static_cast<uint8_t>(given.dtype_bits)};
  tensor.ndim = given.ndim;
  std::copy_n(given.shape, given.ndim, tensor.shape.begin());
  std::copy_n(given.strides, given.ndim, tensor.strides.begin());
  return tensor;
}

void run_step(core::DeferredStep& step, const kvx_mlx_tensor* given, DLDevice device) {
  std::optional<Tensor> tensors[KVX_MLX_TENSORS];
  for (int i = 0; i < KVX_MLX_TENSORS; ++i) tensors[i] = from_table(given[i], device);
  step.run({.q = core::pointer_or_null(tensors[KVX_MLX_QUERIES]),
            .k = core::pointer_or_null(tensors[KVX_MLX_KEYS]),
            .v = core::pointer_or_null(tensors[KVX_MLX_VALUES]),
            .mask = core::pointer_or_null(tensors[KVX_MLX_MASK]),
            .sink_logits = core::pointer_or_null(tensors[KVX_MLX_SINK_LOGITS]),
            .out = core::pointer_or_null(tensors[KVX_MLX_OUT])});
}

// MLX commits its command buffers before an evaluation returns.
void encode_step(core::DeferredStep& step, const kvx_mlx_tensor* given,
                 const kvx_mlx_encoder& mlx) {
  TableEncoder encoder(mlx);
  const OpenCommands commands{.command_buffer = mlx.command_buffer, .wrapped_encoder = &encoder};
  const CommandHost host{.lend = [&](const auto& encode) { encode(commands); },
                         .commits_unasked = true};
  NoWait request{&host};
  const ScopedNoWait scope(&request);
  run_step(step, given, step.device());
}

const char* run_from_table(void* handle, const kvx_mlx_tensor* tensors,
                           const kvx_mlx_encoder* encoder) {
  thread_local char failure[2048];
  try {
    core::DeferredStep& step = *static_cast<StepHandle*>(handle)->step;
    encoder ? encode_step(step, tensors, *encoder) : run_step(step, tensors, kHost);
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(failure, sizeof failure, "%s", error.what());
    return failure;
  }
}

constexpr kvx_mlx_table kTable{
    .retain = [](const void* step) -> void* {
      return new (std::nothrow) StepHandle(*static_cast<const StepHandle*>(step));
    },
    .release = [](void* step) { delete static_cast<StepHandle*>(step); },
    .run = run_from_table,
    .abandon = [](void* step,
                  const char* reason) { static_cast<StepHandle*>(step)->step->abandon(reason); }};

template <class Target>
StepHandle defer_step(const ChainHandle& chain, const Target& target, int64_t layer,
                      std::optional<std::vector<int64_t>> counts, bool causal, Object scale,
                      Object positions) {
  const Call call("attend");
  core::DeferredCall deferred{target, layer, std::move(counts), causal,
                              call.optional_number("scale", scale)};
  // The copy is kvx's own, so dropping it needs no GIL.
  if (!positions.is_none())
    deferred.positions = clone_host(call.host_indices("positions", positions));
  const WarnOnReturn warnings;
  chain.chain->pass_on_warnings();
  return {std::make_shared<core::DeferredStep>(chain.chain, std::move(deferred))};
}

}  // namespace

void bind_deferred(nb::module_& module) {
  nb::class_<ChainHandle> chain(module, "DeferredChain");
  chain.def(nb::init<>());
  define(chain, "defer", defer_step<Batch>);
  define(chain, "defer", defer_step<Sequence>);
  chain.def("failure", [](const ChainHandle& self) { return self.chain->failure(); });
  chain.def("fail", [](const ChainHandle& self, const std::string& reason) {
    const ReleasedGil released;
    self.chain->fail(reason);
  });
  chain.def("pass_on_warnings", [](const ChainHandle& self) {
    const WarnOnReturn warnings;
    self.chain->pass_on_warnings();
  });

  nb::class_<StepHandle>(module, "DeferredStep")
      .def("address", [](const StepHandle& self) { return reinterpret_cast<uintptr_t>(&self); })
      .def("claim_room",
           [](const StepHandle& self, int64_t tokens) {
             return Call("attend").run([&] { return self.step->claim_room(tokens); });
           })
      .def("can_encode", [](const StepHandle& self, int64_t first_index, double products) {
        return self.step->can_encode(first_index, products);
      });
  module.def("mlx_table", [] { return reinterpret_cast<uintptr_t>(&kTable); });
}

}  // namespace kvx::python
