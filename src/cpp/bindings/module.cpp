#include "bindings/parts.h"
#include "core/devices.h"
#include "core/message.h"
#include "cpu/kernels.h"
#include "kvx/cache.h"
#include "kvx/threads.h"

namespace kvx::python {
namespace {

nb::tuple to_python(Planes planes) {
  return nb::make_tuple(Array{std::move(planes.codes)}, python::to_python(std::move(planes.scales)),
                        planes.static_scales, format_name(planes.format), planes.rotated);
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
  nb::class_<LayerOptions>(module, "LayerOptions")
      .def(nb::init<int64_t, Encoding, Encoding, std::optional<int64_t>>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none());
  module.def("format_name", [](std::string_view name) { return format_name(parse_format(name)); });
}

void bind_cache(nb::module_& module) {
  nb::class_<Cache> type(module, "Cache");
  define<6>(
      type, "__init__",
      [](Cache* self, std::vector<LayerOptions> layers, int64_t block_size, std::string device,
         std::optional<int64_t> memory_limit, int64_t sink_tokens, int64_t max_rollback) {
        new (self) Cache({std::move(layers), block_size, std::move(device), memory_limit,
                          sink_tokens, max_rollback});
      });
  type.def("sequence", &Cache::sequence, Unlocked());
  type.def("batch", &Cache::batch, Unlocked());
  type.def("clear", &Cache::clear, Unlocked());
  type.def("generation", &Cache::generation, Unlocked());
  define_with_integer(type, "reserve", "tokens",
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
  bind_sequences(module);
  bind_ops(module);
  bind_cache(module);

  module.def("devices", devices);
  module.def("device_name", [](std::string_view name) { return device_text(parse_device(name)); });
  module.def("hardware_name",
             [](std::string_view name) { return hardware_name(parse_device(name)); });
  module.def("get_num_threads", get_num_threads);
  define<1>(module, "set_num_threads", [](Object count) {
    set_num_threads(Call("set_num_threads").integer("the count", count));
  });
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const cpu::Kernels* build : cpu::runnable_kernels()) names.push_back(build->name);
    return names;
  });
  module.def("instruction_set", [] { return cpu::chosen_kernels().name; });
}

}  // namespace kvx::python
