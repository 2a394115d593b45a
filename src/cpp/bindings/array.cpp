#include "bindings/array.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "backend/devices.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "bindings/buffer.h"
#include "bindings/call.h"
#include "bindings/capsule.h"
#include "bindings/torch.h"

namespace kvx::python {
namespace {

using namespace nb::literals;
using OptionalPair = std::optional<std::pair<int, int>>;

// Returns a function of kvx._frameworks, which handles what differs between frameworks.
nb::object frameworks(const char* function) {
  return nb::module_::import_("kvx._frameworks").attr(function);
}

// Takes a plain numpy array quickly. For anything unusual it returns nothing, and Python takes
// over.
std::optional<Tensor> take_numpy_array(nb::handle object) {
  static PyObject* const type =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr();
  static PyObject* const method = PyUnicode_InternFromString("__dlpack__");
  if (object.type().ptr() != type) return std::nullopt;
  const nb::object capsule = nb::steal(PyObject_CallMethodNoArgs(object.ptr(), method));
  if (capsule.is_valid()) return consume_capsule(capsule);
  PyErr_Clear();
  return std::nullopt;
}

template <class... Parts>
[[noreturn]] void refuse_export(const Parts&... parts) {
  throw nb::buffer_error(text("__dlpack__: ", parts...).c_str());
}

// Returns the stream that a consumer has named, or nothing if it wants no ordering.
std::optional<void*> consumer_stream(nb::handle stream, DLDevice device) {
  // In DLPack, None means the same as 1.
  int64_t number = 1;
  const bool is_number =
      stream.is_none() || (PyLong_CheckExact(stream.ptr()) && nb::try_cast(stream, number));
  if (is_number && number == -1) return std::nullopt;
  if (!find_streams(device)) {
    if (stream.is_none()) return std::nullopt;
    refuse_export("stream is ", nb::repr(stream).c_str(), " but must be None for an array on ",
                  device_text(device), ".");
  }
  // The driver would take any other small number for an address, and crash.
  const bool names_a_stream = number == 1 || number == 2 || number >= 4096;
  if (!is_number || !names_a_stream) {
    refuse_export("stream is ", nb::repr(stream).c_str(),
                  " but must be a CUDA stream's handle, 1 for",
                  " the legacy default stream, 2 for the thread's own, or -1.");
  }
  return stream_from_number(number);
}

// Returns the device that a consumer has asked for, by default the tensor's own.
DLDevice consumer_device(const Tensor& tensor, OptionalPair dl_device) {
  if (!dl_device) return tensor.device;
  const auto [type, index] = *dl_device;
  const DLDevice device = canonical({static_cast<DLDeviceType>(type), index});
  if (device.device_id != index || !is_available(device)) {
    refuse_export("the array is on ", device_text(tensor.device), " and cannot go to the device (",
                  type, ", ", index, ").");
  }
  return device;
}

bool has_negative_stride(const Tensor& tensor) {
  const std::span strides(tensor.strides.data(), tensor.ndim);
  return std::ranges::any_of(strides, [](int64_t stride) { return stride < 0; });
}

// Whether the tensor is a row-major one with its axes in some order.
bool is_compact(Tensor tensor) {
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const auto first = tensor.strides.begin();
    tensor.swap_axes(axis, std::max_element(first + axis, first + tensor.ndim) - first);
  }
  return is_row_major(tensor);
}

// JAX refuses all other strides, and DLPack gives it no way to ask for a copy.
bool needs_copy_for_jax(const Tensor& tensor) {
  if (is_row_major(tensor) || !nb::cast<bool>(frameworks("is_called_by_jax")())) return false;
  const auto shape = std::span(tensor.shape).first(tensor.ndim);
  return !is_compact(tensor) || std::ranges::min(shape) <= 1;
}

// This is Array.__dlpack__.
nb::object export_capsule(nb::handle_t<Array> self, nb::handle stream, OptionalPair max_version,
                          OptionalPair dl_device, std::optional<bool> copy) {
  const Tensor& tensor = nb::cast<const Array&>(self).tensor;
  const DLDevice device = consumer_device(tensor, dl_device);
  const DLDevice stream_device = find_streams(device) ? device : tensor.device;
  const std::optional<void*> consumer = consumer_stream(stream, stream_device);

  const bool forbids_copy = copy.has_value() && !*copy;
  const bool can_share =
      same_device(device, tensor.device) || (is_host(device) && host_view(tensor));
  if (!can_share && forbids_copy) {
    refuse_export("the array needs a copy to reach ", device_text(device), ". Allow one.");
  }
  const bool versioned = max_version && max_version->first >= 1;
  const bool would_be_writable = tensor.read_only && !versioned;
  if (would_be_writable && forbids_copy) {
    refuse_export("a legacy capsule cannot say that this array is read-only. ",
                  "Pass max_version=(1, 0), or allow a copy.");
  }
  // torch ends the process when it is handed a negative stride.
  const bool has_bad_strides = has_negative_stride(tensor) || needs_copy_for_jax(tensor);
  const bool copied = copy.value_or(!can_share || would_be_writable || has_bad_strides);

  const Array result = move_array(self, device, copied);
  if (result.latest_use && consumer) {
    result.latest_use->hand_to_stream(result.tensor, *consumer);
  } else if (result.latest_use) {
    get_streams(device).note_foreign_use(result.tensor, /*on_any_stream=*/true);
  }
  return make_capsule(result.tensor, versioned, copied);
}

nb::tuple shape_of(const Array& array) {
  nb::list sizes;
  for (int axis = 0; axis < array.tensor.ndim; ++axis) sizes.append(array.tensor.shape[axis]);
  return nb::tuple(sizes);
}

// Readies a result of take_array for Python to keep.
Array checked_to_keep(const char* operation, const char* name, Array array) {
  try {
    check_available(array.tensor.device);
  } catch (const DeviceError& error) {
    fail<DeviceError>(operation, ": ", name, " is on ", device_text(array.tensor.device), ", but ",
                      error.what(), " Move it to the CPU first.");
  }
  if (!array.tensor.data && array.tensor.size() > 0) fail(operation, ": ", name, " has no data.");
  // This throws for a tensor that does not lie within its buffer.
  host_view(array.tensor);
  if (array.awaits_torch) finish_torch_work();
  if (array.latest_use) return array;
  // The array outlives this call, so a later one in another stream must know what to wait for.
  Array kept(std::move(array.tensor), array.from_torch);
  kept.is_copy = array.is_copy;
  return kept;
}

Array from_capsule(nb::handle capsule, bool read_only, bool from_torch) {
  const bool is_copy = is_flagged_as_copy(capsule);
  Array array{consume_capsule(capsule), from_torch};
  array.tensor.read_only |= read_only;
  array.is_copy = is_copy;
  return array;
}

// Compares two exports of one tensor, which both are still alive.
bool is_same_memory(const Array& first, const Array& second) {
  return first.tensor.data == second.tensor.data &&
         first.tensor.byte_offset == second.tensor.byte_offset;
}

}  // namespace

Array move_array(nb::handle self, DLDevice device, bool must_copy) {
  const Array& array = nb::cast<const Array&>(self);
  if (is_shared_gpu(array.tensor.device)) finish_unawaited_calls();
  const bool stays = same_device(array.tensor.device, device);
  if (stays && !must_copy) return array;
  Call at_source("to", array.tensor.device);
  Tensor tensor = at_source.tensor("the array", self);
  const auto transfer = [&] {
    return must_copy ? copy_to(tensor, device) : to_device(tensor, device);
  };
  if (find_streams(tensor.device)) {
    if (stays) return Array(at_source.run(transfer));
    // An array leaves a GPU by way of the host. That makes a copy already.
    tensor = at_source.run([&] { return to_host(tensor); });
    if (!find_streams(device)) return Array(to_device(tensor, device));
  }
  return Array(Call("to", device).run(transfer));
}

Array take_array(const char* operation, const char* name, nb::handle object, Memory memory) {
  if (auto tensor = take_torch_tensor(object, /*is_written=*/memory == Memory::kOwn)) {
    // The call works in torch's stream, so the array has no latest use to wait for.
    Array array;
    array.tensor = std::move(*tensor);
    array.from_torch = true;
    array.awaits_torch = is_shared_gpu(array.tensor.device);
    return array;
  }
  if (nb::isinstance<Array>(object)) return nb::cast<const Array&>(object);
  if (auto tensor = take_numpy_array(object)) return Array(std::move(*tensor));
  const nb::object convert = frameworks(memory == Memory::kOwn ? "to_own_array" : "to_array");
  Array array = nb::cast<const Array&>(convert(operation, name, object));
  array.awaits_torch = array.from_torch && is_shared_gpu(array.tensor.device);
  return array;
}

void bind_array(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                {Py_bf_releasebuffer, reinterpret_cast<void*>(release_buffer)},
                                {0, nullptr}};
  nb::class_<Array>(module, "Array", nb::type_slots(slots), nb::is_final(),
                    "A tensor that any DLPack consumer, and numpy.asarray, takes without a copy.")
      .def_prop_ro("shape", shape_of)
      .def_prop_ro("dtype", [](const Array& self) { return self.tensor.dtype.name(); })
      .def_prop_ro("device", [](const Array& self) { return device_text(self.tensor.device); })
      .def(
          "to",
          [](nb::handle_t<Array> self, nb::handle name) -> nb::object {
            const DLDevice device = parse_device(nb::str(name).c_str());
            const DLDevice place = nb::cast<const Array&>(self).tensor.device;
            if (same_device(device, place)) return nb::borrow(self);
            return nb::cast(move_array(self, device, /*must_copy=*/false));
          },
          "device"_a, "The array on that device. It shares its memory where it can.")
      .def("__dlpack__", export_capsule, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__",
           [](const Array& self) {
             const DLDevice device = self.tensor.device;
             return std::pair<int, int>(device.device_type, canonical(device).device_id);
           })
      .def(
          "__array__",
          [](nb::handle_t<Array> self, nb::handle dtype, nb::handle copy) {
            return frameworks("as_numpy")(self, dtype, copy);
          },
          "dtype"_a = nb::none(), "copy"_a = nb::none());

  module.def(
      "take_array",
      [](const char* operation, const char* name, nb::handle object) {
        return checked_to_keep(operation, name, take_array(operation, name, object, Memory::kOwn));
      },
      "operation"_a, "name"_a, "x"_a.none());
  module.def("from_capsule", from_capsule, "capsule"_a.none(), "read_only"_a, "from_torch"_a);
  module.def("is_same_memory", is_same_memory);
  module.def("set_is_copy", [](Array& array, bool is_copy) { array.is_copy = is_copy; });
  module.def("retyped", [](Array array, uint8_t code) {
    array.tensor.dtype.code = code;
    return array;
  });
  module.def("swap_middle_axes", [](nb::handle object) {
    // The result serves one call, so a tensor of torch's needs no mark on its stream.
    Array array = take_array("update", "a tensor", object, Memory::kAny);
    if (array.from_torch && find_streams(array.tensor.device)) {
      array.latest_use = nullptr;
    } else if (!array.awaits_torch) {
      array = checked_to_keep("update", "a tensor", std::move(array));
    }
    array.tensor.swap_axes(1, 2);
    return array;
  });
}

}  // namespace kvx::python
