// A step of kvx's as a node in MLX's graph.
//
// MLX's C++ ABI changes with each release. So this file is installed as source, and kvx.mlx_lm
// compiles it against the user's own MLX, with KVX_MLX_METAL if that has a GPU.
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <mlx/backend/cpu/encoder.h>
#include <mlx/primitives.h>
#include <mlx/scheduler.h>
#ifdef KVX_MLX_METAL
#include <mlx/backend/metal/device.h>
#endif

#include "mlx_table.h"

namespace {

namespace mx = mlx::core;

using Step = std::shared_ptr<void>;

// A step's tensors, as kvx takes them.
struct Tensors {
  kvx_mlx_tensor all[KVX_MLX_TENSORS] = {};
};

int32_t dlpack_code(mx::Dtype dtype) {
  constexpr int32_t kFloat = 2, kBfloat = 4, kBool = 6;
  if (dtype == mx::bool_) return kBool;
  if (dtype == mx::bfloat16) return kBfloat;
  if (dtype == mx::float16 || dtype == mx::float32 || dtype == mx::float64) return kFloat;
  throw std::invalid_argument("kvx takes only floats and booleans.");
}

kvx_mlx_tensor describe(const mx::array& array, bool is_on_gpu) {
  kvx_mlx_tensor tensor = {};
  if (array.ndim() > std::size(tensor.shape))
    throw std::invalid_argument("kvx takes up to 4 axes.");
  tensor.is_given = true;
  if (array.size() > 0) {
    mx::allocator::Buffer buffer = array.buffer();
    tensor.data = is_on_gpu ? buffer.ptr() : buffer.raw_ptr();
    tensor.byte_offset = array.offset();
  }
  tensor.dtype_code = dlpack_code(array.dtype());
  tensor.dtype_bits = static_cast<int32_t>(8 * array.itemsize());
  tensor.ndim = static_cast<int32_t>(array.ndim());
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    tensor.shape[axis] = array.shape(axis);
    tensor.strides[axis] = array.strides(axis);
  }
  return tensor;
}

// Calls body(), and returns null or what it threw.
template <class Body>
const char* failure_of(const Body& body) noexcept {
  thread_local char failure[1024];
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(failure, sizeof failure, "%s", error.what());
    return failure;
  }
}

#ifdef KVX_MLX_METAL
mx::metal::CommandEncoder& encoder_in(void* context) {
  return *static_cast<mx::metal::CommandEncoder*>(context);
}

// set_buffer orders whole encoders by fences. Within one, kvx's own barriers do the rest.
kvx_mlx_encoder lend(mx::metal::CommandEncoder& encoder) {
  kvx_mlx_encoder lent = {};
  lent.context = &encoder;
  lent.command_buffer = encoder.get_command_buffer();
  lent.set_pipeline = [](void* context, void* pipeline) {
    auto* const state = static_cast<MTL::ComputePipelineState*>(pipeline);
    return failure_of([&] { encoder_in(context).set_compute_pipeline_state(state); });
  };
  lent.set_bytes = [](void* context, const void* bytes, size_t size, int index) {
    const auto* const start = static_cast<const char*>(bytes);
    return failure_of([&] { encoder_in(context).set_bytes(start, static_cast<int>(size), index); });
  };
  lent.set_buffer = [](void* context, void* handle, int64_t offset, int index) {
    const auto* const buffer = static_cast<const MTL::Buffer*>(handle);
    return failure_of([&] { encoder_in(context).set_buffer(buffer, index, offset); });
  };
  lent.dispatch = [](void* context, const int64_t threadgroups[3], int threads) {
    const MTL::Size grid(threadgroups[0], threadgroups[1], threadgroups[2]);
    return failure_of(
        [&] { encoder_in(context).dispatch_threadgroups(grid, MTL::Size(threads, 1, 1)); });
  };
  lent.barrier = [](void* context) { return failure_of([&] { encoder_in(context).barrier(); }); };
  return lent;
}
#endif

// Its inputs are the step's own, and then the *link* of the step before it, if there is one. Its
// outputs are a link, which holds nothing but keeps the steps in order, and then any attention.
class KvxStep final : public mx::Primitive {
 public:
  // `roles` has the place among a step's tensors for each of its own inputs.
  KvxStep(mx::Stream stream, const kvx_mlx_table& table, Step step, std::vector<int> roles)
      : Primitive(stream), table_(table), step_(std::move(step)), roles_(std::move(roles)) {}

  const char* name() const override { return "KvxStep"; }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    const Tensors tensors = prepare(inputs, outputs, false);
    // MLX keeps the inputs until the task has run, but not the output that it was asked for.
    const auto task = [table = &table_, step = step_, tensors, stream = stream(),
                       kept = outputs.back().data_shared_ptr()] {
      // MLX goes on after a task has failed, and would hand over tensors that were never written.
      if (const char* const failure = failure_of([&] { mx::scheduler::check_error(stream); })) {
        table->abandon(step.get(), failure);
        throw std::runtime_error(failure);
      }
      if (const char* const failure = table->run(step.get(), tensors.all, nullptr)) {
        throw std::runtime_error(failure);
      }
    };
    mx::cpu::get_command_encoder(stream()).dispatch(task);
  }

  void eval_gpu([[maybe_unused]] const std::vector<mx::array>& inputs,
                [[maybe_unused]] std::vector<mx::array>& outputs) override {
#ifdef KVX_MLX_METAL
    const Tensors tensors = prepare(inputs, outputs, true);
    const kvx_mlx_encoder encoder = lend(mx::metal::get_command_encoder(stream()));
    if (const char* const failure = table_.run(step_.get(), tensors.all, &encoder)) {
      throw std::runtime_error(failure);
    }
#else
    throw std::runtime_error("kvx's primitive was built without Metal.");
#endif
  }

 private:
  Tensors prepare(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs,
                  bool is_on_gpu) const {
    for (mx::array& output : outputs) output.set_data(mx::allocator::malloc(output.nbytes()));
    *outputs[0].data<bool>() = true;
    Tensors tensors;
    for (size_t i = 0; i < roles_.size(); ++i)
      tensors.all[roles_[i]] = describe(inputs[i], is_on_gpu);
    if (outputs.size() > 1) tensors.all[KVX_MLX_OUT] = describe(outputs[1], is_on_gpu);
    return tensors;
  }

  const kvx_mlx_table& table_;
  const Step step_;
  const std::vector<int> roles_;
};

const kvx_mlx_table* connected_table = nullptr;
size_t python_header_bytes = 0;

// In a Python object of nanobind's, the offset of the C++ object follows Python's own header.
// Reading it here needs neither Python's headers nor the nanobind that MLX was built with.
mx::array& array_in(void* object) {
  char* const bytes = static_cast<char*>(object);
  int32_t offset = 0;
  std::memcpy(&offset, bytes + python_header_bytes, sizeof offset);
  return *reinterpret_cast<mx::array*>(bytes + offset);
}

}  // namespace

extern "C" {
#pragma GCC visibility push(default)

void kvx_mlx_connect(const kvx_mlx_table* table, size_t header_bytes) {
  connected_table = table;
  python_header_bytes = header_bytes;
}

// Adds a step to the graph. From `q` on, the arguments are mx.array objects or null, and `link` and
// `out` are overwritten with its outputs. Returns null, or why it added nothing.
const char* kvx_mlx_add_step(const void* step, bool is_on_gpu, int32_t value_dim, void* q, void* k,
                             void* v, void* mask, void* sink_logits, void* earlier_link, void* link,
                             void* out) {
  return failure_of([&] {
    void* const given[] = {q, k, v, mask, sink_logits};
    std::vector<mx::array> inputs;
    std::vector<int> roles;
    for (int role = 0; role < KVX_MLX_OUT; ++role) {
      if (!given[role]) continue;
      inputs.push_back(array_in(given[role]));
      roles.push_back(role);
      // A compiled graph would run the step again and again.
      if (inputs.back().is_tracer()) throw std::invalid_argument("MLX is tracing a function.");
    }
    if (earlier_link) inputs.push_back(array_in(earlier_link));

    std::vector<mx::Shape> shapes{{}};
    std::vector<mx::Dtype> dtypes{mx::bool_};
    if (q) {
      shapes.push_back(inputs[0].shape());
      shapes.back().back() = value_dim;
      dtypes.push_back(inputs[0].dtype());
    }
    void* const handle = connected_table->retain(step);
    if (!handle) throw std::bad_alloc();
    const mx::Stream stream = mx::default_stream(is_on_gpu ? mx::Device::gpu : mx::Device::cpu);
    const auto primitive = std::make_shared<KvxStep>(
        stream, *connected_table, Step(handle, connected_table->release), std::move(roles));
    const std::vector<mx::array> outputs =
        mx::array::make_arrays(std::move(shapes), dtypes, primitive, inputs);
    array_in(link) = outputs[0];
    if (q) array_in(out) = outputs[1];
  });
}

#pragma GCC visibility pop
}
