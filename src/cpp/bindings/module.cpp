// The module itself: its errors, and the functions that belong to no class.
#include "backend/devices.h"
#include "bindings/parts.h"
#include "kvx/cache.h"
#include "kvx/threads.h"

namespace kvx::python {
namespace {

// nanobind's own translation would fail on a message with a path that is not UTF-8.
nb::object message_of(const std::exception& error) {
  const std::string_view words = error.what();
  return nb::steal(PyUnicode_DecodeUTF8(words.data(), words.size(), "backslashreplace"));
}

void set_python_error(PyObject* type, const std::exception& error) {
  const nb::object message = message_of(error);
  if (message.is_valid()) PyErr_SetObject(type, message.ptr());
}

void set_cache_full_error(nb::handle type, const CacheFullError& error) {
  const nb::object message = message_of(error);
  if (!message.is_valid()) return;
  const nb::object raised = type(message);
  raised.attr("needed_bytes") = error.needed_bytes;
  raised.attr("available_bytes") = error.available_bytes;
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void bind_errors(nb::module_& module) {
  static PyObject* const cache_full_error =
      nb::exception<CacheFullError>(module, "CacheFullError", PyExc_MemoryError).release().ptr();
  nb::setattr(cache_full_error, "needed_bytes", nb::none());
  nb::setattr(cache_full_error, "available_bytes", nb::none());
  static PyObject* const snapshot_error =
      nb::exception<SnapshotError>(module, "SnapshotError", PyExc_OSError).release().ptr();
  nb::exception<DeviceError>(module, "DeviceError", PyExc_RuntimeError);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const TypeError& error) {
      set_python_error(PyExc_TypeError, error);
    } catch (const std::invalid_argument& error) {
      set_python_error(PyExc_ValueError, error);
    } catch (const CacheFullError& error) {
      set_cache_full_error(cache_full_error, error);
    } catch (const SnapshotError& error) {
      set_python_error(snapshot_error, error);
    }
  });
}

}  // namespace

NB_MODULE(_core, module) {
  // Frameworks hold exported arrays until the process ends; that is no leak to warn of.
  nb::set_leak_warnings(false);
  kvx::collect_warnings();
  prepare_for_signals();
  bind_errors(module);
  bind_array(module);
  bind_array_memory(module);
  bind_torch(module);
  bind_options(module);
  bind_sequence(module);
  bind_batch(module);
  bind_plan(module);
  bind_streams(module);
  bind_unawaited(module);
  bind_deferred(module);
  bind_ops(module);
  bind_cache(module);
  bind_persist(module);
  bind_xla(module);

  module.attr("version") = KVX_VERSION;
  module.def("devices", devices, "List the devices that this build can use on this machine.");
  module.def("device_name", [](std::string_view name) { return device_text(parse_device(name)); });
  module.def("hardware_name",
             [](std::string_view name) { return get_device(parse_device(name)).hardware_name(); });
  module.def("get_num_threads", get_num_threads, "Tell how many threads the CPU's kernels use.");
  define(module, "set_num_threads", [](Object count) {
    set_num_threads(Call("set_num_threads").integer("the count", count));
  });
  module.def("instruction_sets", [] { return host_device().instruction_sets(); });
  module.def("instruction_set", [] { return host_device().instruction_set(); });
}

}  // namespace kvx::python
