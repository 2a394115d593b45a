// kvx._core: the C++ API, one to one. python/kvx/_core.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/call.h"
#include "cpu/kernels.h"
#include "kvx/cache.h"
#include "kvx/threads.h"

namespace kvx::python {
namespace {

using Object = nb::handle;

// Lets `Count` arguments be None, so that Call is the one to refuse it.
template <size_t Count, class Scope, class Function>
void define(Scope& scope, const char* name, Function function) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    scope.def(name, function, (static_cast<void>(Index), nb::arg().none())...);
  }(std::make_index_sequence<Count>{});
}

nb::object to_python(std::optional<Tensor> tensor) {
  return tensor ? nb::cast(Array{std::move(*tensor)}) : nb::none();
}

nb::tuple to_python(KeysValues pair) {
  return nb::make_tuple(Array{std::move(pair.keys)}, Array{std::move(pair.values)});
}

nb::tuple to_python(Planes planes) {
  return nb::make_tuple(Array{std::move(planes.codes)}, to_python(std::move(planes.scales)),
                        planes.static_scales, format_name(planes.format), planes.rotated);
}

template <class Target>
void bind_steps(nb::class_<Target>& type) {
  // Calls step() for a sequence, and step(counts) for a batch.
  constexpr auto with_counts = [](const Call& call, Object counts, const auto& step) {
    if constexpr (std::is_same_v<Target, Batch>) {
      if (counts.is_none()) return call.run([&] { return step(Counts{}); });
      const std::vector<int64_t> values = call.integers("counts", counts);
      return call.run([&] { return step(Counts{values}); });
    } else {
      return call.run(step);
    }
  };

  define<4>(type, "append", [=](Target& self, Object layer, Object k, Object v, Object counts) {
    Call call("append");
    const int64_t index = call.integer("layer", layer);
    const Tensor keys = call.tensor("k", k), values = call.tensor("v", v);
    with_counts(call, counts, [&](auto... packed) { self.append(index, keys, values, packed...); });
  });

  define<12>(
      type, "attend",
      [=](Target& self, Object layer, Object q, Object k, Object v, Object causal, Object scale,
          Object mask, Object softcap, Object sink_logits, Object return_lse, Object out,
          Object counts) {
        Call call("attend");
        const int64_t index = call.integer("layer", layer);
        const Tensor queries = call.tensor("q", q);
        const auto keys = call.optional_tensor("k", k), values = call.optional_tensor("v", v);
        const auto masks = call.optional_tensor("mask", mask);
        const auto sinks = call.optional_tensor("sink_logits", sink_logits);
        const auto target = call.optional_tensor("out", out);
        const AttendOptions options{.k = pointer(keys),
                                    .v = pointer(values),
                                    .causal = call.flag("causal", causal),
                                    .scale = call.optional_number("scale", scale),
                                    .mask = pointer(masks),
                                    .softcap = call.optional_number("softcap", softcap),
                                    .sink_logits = pointer(sinks),
                                    .return_lse = call.flag("return_lse", return_lse),
                                    .out = pointer(target)};
        Attention result = with_counts(call, counts, [&](auto... packed) {
          return self.attend(index, queries, options, packed...);
        });
        return nb::make_tuple(Array{std::move(result.out)}, to_python(std::move(result.lse)));
      });
}

// Binds a method whose only argument is an integer.
template <class Target, class Method>
void bind_with_integer(nb::class_<Target>& type, const char* name, const char* argument,
                       Method method) {
  define<1>(type, name, [=](Target& self, Object value) {
    const Call call(name);
    const int64_t number = call.integer(argument, value);
    return call.run([&] { return method(self, number); });
  });
}

void bind_sequence(nb::module_& module) {
  using Unlocked = nb::call_guard<ReleasedGil>;
  nb::class_<Sequence> type(module, "Sequence");
  bind_steps(type);
  define<5>(
      type, "read",
      [](Sequence& self, Object layer, Object start, Object stop, uint8_t code, uint8_t bits) {
        const Call call("read");
        const int64_t index = call.integer("layer", layer), first = call.integer("start", start);
        std::optional<int64_t> end;
        if (!stop.is_none()) end = call.integer("stop", stop);
        return to_python(call.run([&] { return self.read(index, first, end, {code, bits}); }));
      });
  define<1>(type, "view", [](Sequence& self, Object layer) {
    const Call call("view");
    const int64_t index = call.integer("layer", layer);
    return to_python(call.run([&] { return self.view(index); }));
  });
  bind_with_integer(type, "block_table", "layer",
                    [](Sequence& self, int64_t layer) { return Array{self.block_table(layer)}; });
  bind_with_integer(type, "truncate", "the new length",
                    [](Sequence& self, int64_t length) { self.truncate(length); });
  bind_with_integer(type, "length", "layer",
                    [](Sequence& self, int64_t layer) { return self.length(layer); });
  type.def("__len__", [](Sequence& self) { return self.length(); }, Unlocked());
  type.def("fork", &Sequence::fork, Unlocked());
  type.def("free", &Sequence::free, Unlocked());
}

void bind_batch(nb::module_& module) {
  nb::class_<Batch> type(module, "Batch");
  bind_steps(type);
  define<1>(type, "reorder", [](Batch& self, Object indices) {
    const Call call("reorder");
    const std::vector<int64_t> order = call.integers("indices", indices);
    call.run([&] { self.reorder(order); });
  });
}

void bind_options(nb::module_& module) {
  nb::class_<Encoding>(module, "Encoding")
      .def(
          "__init__",
          [](Encoding* self, int64_t dim, std::string_view format, std::vector<float> scales,
             std::optional<bool> rotate) {
            new (self) Encoding{dim, parse_format(format), std::move(scales), rotate};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  nb::class_<LayerOptions>(module, "LayerOptions").def(nb::init<int64_t, Encoding, Encoding>());
  module.def("format_name", [](std::string_view name) { return format_name(parse_format(name)); });
}

void bind_cache(nb::module_& module) {
  using Unlocked = nb::call_guard<ReleasedGil>;
  nb::class_<Cache> type(module, "Cache");
  type.def(
      "__init__",
      [](Cache* self, std::vector<LayerOptions> layers, int64_t block_size, std::string device,
         std::optional<int64_t> memory_limit) {
        new (self) Cache({std::move(layers), block_size, std::move(device), memory_limit});
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
  type.def("sequence", &Cache::sequence, Unlocked());
  type.def("batch", &Cache::batch, Unlocked());
  type.def("clear", &Cache::clear, Unlocked());
  type.def("generation", &Cache::generation, Unlocked());
  bind_with_integer(type, "reserve", "tokens",
                    [](Cache& self, int64_t tokens) { self.reserve(tokens); });
  define<1>(type, "buffers", [](Cache& self, Object layer) {
    const Call call("buffers");
    const int64_t index = call.integer("layer", layer);
    Buffers buffers = call.run([&] { return self.buffers(index); });
    return nb::make_tuple(to_python(std::move(buffers.keys)), to_python(std::move(buffers.values)));
  });
  type.def("stats", [](Cache& self) {
    const Stats stats = Call("stats").run([&] { return self.stats(); });
    return nb::make_tuple(stats.used_bytes, stats.resident_bytes, stats.reserved_bytes,
                          stats.used_blocks, stats.free_blocks, stats.sequences);
  });
}

void bind_errors(nb::module_& module) {
  nb::exception<CacheFullError>(module, "CacheFullError", PyExc_MemoryError);
  nb::exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
}

}  // namespace

NB_MODULE(_core, module) {
  // Frameworks hold exported arrays until the process ends; that is no leak to warn of.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_array(module);
  bind_torch(module);
  bind_options(module);
  bind_sequence(module);
  bind_batch(module);
  bind_cache(module);

  module.def("devices", devices);
  module.def("get_num_threads", get_num_threads);
  define<1>(module, "set_num_threads", [](Object count) {
    set_num_threads(Call("set_num_threads").integer("the count", count));
  });
  define<1>(module, "rotate", [](Object x) {
    Call call("rotate");
    const Tensor tensor = call.tensor("x", x);
    return Array{call.run([&] { return rotate(tensor); })};
  });
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const cpu::Kernels* build : cpu::runnable_kernels()) names.push_back(build->name);
    return names;
  });
  module.def("instruction_set", [] { return cpu::chosen_kernels().name; });
}

}  // namespace kvx::python
