#include "backend/devices.h"
#include "base/message.h"
#include "bindings/parts.h"
#include "cache/private_api.h"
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
  nb::class_<SparseRule>(module, "SparseRule")
      .def("__init__",
           [](SparseRule* self, int retrieval, int64_t pick, int64_t init, int64_t local,
              int64_t layer_step, int64_t token_step, int64_t layer_offset) {
             new (self) SparseRule{Retrieval(retrieval), pick,       init,        local,
                                   layer_step,           token_step, layer_offset};
           });
  nb::class_<SparseOptions>(module, "SparseOptions")
      .def("__init__", [](SparseOptions* self, int anchor, int64_t samples, SparseRule rule) {
        new (self) SparseOptions{Anchor(anchor), samples, rule};
      });
  module.def("format_name", [](std::string_view name) { return format_name(parse_format(name)); });
  module.def("format_names", [] {
    std::vector<std::string_view> names;
    for (const FormatInfo& format : kFormats) names.push_back(format.name);
    return names;
  });
  module.def("exact_tokens", [](const Cache& cache) {
    const ExactTokens exact = core::layout_of(cache).exact;
    return std::pair(exact.first, exact.last);
  });
  module.def("steady_bytes", [](const Cache& cache, int64_t tokens) {
    return core::layout_of(cache).steady_bytes(tokens);
  });
}

void bind_cache(nb::module_& module) {
  nb::class_<Cache> type(module, "Cache");
  define<11>(type, "__init__",
             [](Cache* self, std::vector<LayerOptions> layers, int64_t block_size,
                std::string device, std::optional<int64_t> memory_limit, int64_t sink_tokens,
                int64_t max_rollback, std::optional<nb::bytes> spill_dir, std::string model_id,
                std::optional<std::pair<int64_t, int64_t>> exact,
                std::optional<SparseOptions> sparse, bool spill_to_host) {
               CacheOptions options{std::move(layers), block_size,  std::move(device),
                                    memory_limit,      sink_tokens, max_rollback};
               if (spill_dir) options.spill_dir.emplace(spill_dir->c_str(), spill_dir->size());
               options.model_id = std::move(model_id);
               if (exact) options.exact_tokens = {exact->first, exact->second};
               options.sparse = sparse;
               options.spill_to_host = spill_to_host;
               new (self) Cache(options);
             });
  type.def("sequence", &Cache::sequence, Unlocked());
  type.def("batch", &Cache::batch, Unlocked());
  type.def("clear", [](Cache& self) { Call("clear", device_of(self)).run([&] { self.clear(); }); });
  type.def("generation", &Cache::generation, Unlocked());
  define_with_integer(type, "reserve", "tokens",
                      [](Cache& self, int64_t tokens) { self.reserve(tokens); });
  define<1>(type, "release_memory", [](Cache& self, Object spill) {
    const Call call("release_memory", device_of(self));
    const bool spills = call.flag("spill", spill);
    return call.run([&] { return self.release_memory(spills); });
  });
  define<1>(type, "buffers", [](Cache& self, Object layer) {
    const Call call("buffers", device_of(self));
    const int64_t index = call.integer("layer", layer);
    Buffers buffers = call.run([&] { return self.buffers(index); });
    return nb::make_tuple(to_python(std::move(buffers.keys)), to_python(std::move(buffers.values)));
  });
  type.def("stats", [](Cache& self) {
    const Stats stats = Call("stats").run([&] { return self.stats(); });
    return nb::make_tuple(stats.used_bytes, stats.resident_bytes, stats.reserved_bytes,
                          stats.used_blocks, stats.free_blocks, stats.sequences,
                          stats.spilled_bytes, stats.prefix_blocks, stats.prefix_hits,
                          stats.prefix_hit_tokens, stats.exact_bytes);
  });
}

// A message may hold a path, which may not be UTF-8.
void raise(PyObject* type, const std::exception& error) {
  const std::string_view words = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(words.data(), words.size(), "backslashreplace"));
  if (message.is_valid()) PyErr_SetObject(type, message.ptr());
}

void bind_errors(nb::module_& module) {
  static PyObject* const full =
      nb::exception<CacheFullError>(module, "CacheFullError", PyExc_MemoryError).release().ptr();
  static PyObject* const snapshot =
      nb::exception<SnapshotError>(module, "SnapshotError", PyExc_OSError).release().ptr();
  nb::exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      raise(PyExc_TypeError, error);
    } catch (const std::invalid_argument& error) {
      raise(PyExc_ValueError, error);
    } catch (const CacheFullError& error) {
      raise(full, error);
    } catch (const SnapshotError& error) {
      raise(snapshot, error);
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
  bind_plan(module);
  bind_streams(module);
  bind_ops(module);
  bind_cache(module);
  bind_persist(module);

  module.attr("version") = KVX_VERSION;
  module.def("devices", devices);
  module.def("device_name", [](std::string_view name) { return device_text(parse_device(name)); });
  module.def("hardware_name",
             [](std::string_view name) { return get_device(parse_device(name)).hardware_name(); });
  module.def("get_num_threads", get_num_threads);
  define<1>(module, "set_num_threads", [](Object count) {
    set_num_threads(Call("set_num_threads").integer("the count", count));
  });
  module.def("instruction_sets", [] { return host_device().instruction_sets(); });
  module.def("instruction_set", [] { return host_device().instruction_set(); });
}

}  // namespace kvx::python
