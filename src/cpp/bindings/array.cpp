#include "bindings/array.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "backend/devices.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "bindings/call.h"
#include "bindings/capsule.h"
#include "bindings/torch.h"

namespace kvx::python {
namespace {

using namespace nb::literals;
using Pair = std::optional<std::pair<int, int>>;

nb::object frameworks(const char* function) {
  return nb::module_::import_("kvx._frameworks").attr(function);
}

// numpy's common case. Anything unusual raises here, and Python then deals with it.
std::optional<Tensor> take_numpy_array(nb::handle object) {
  static PyObject* const type =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr();
  if (object.type().ptr() != type) return std::nullopt;
  const nb::object capsule = nb::steal(PyObject_CallMethod(object.ptr(), "__dlpack__", nullptr));
  if (capsule.is_valid()) return consume_capsule(capsule);
  PyErr_Clear();
  return std::nullopt;
}

template <class... Parts>
[[noreturn]] void refuse_export(const Parts&... parts) {
  throw nb::buffer_error(text("__dlpack__: ", parts...).c_str());
}

// The stream that a consumer has named, or nothing if it wants no ordering.
std::optional<void*> consumer_stream(nb::handle stream, DLDevice device) {
  int64_t number = 1;
  const bool is_number =
      stream.is_none() || (PyLong_CheckExact(stream.ptr()) && nb::try_cast(stream, number));
  if (is_number && number == -1) return std::nullopt;
  if (!find_streams(device)) {
    if (stream.is_none()) return std::nullopt;
    refuse_export("stream is ", nb::repr(stream).c_str(), " but must be None for an array on ",
                  device_text(device), ".");
  }
  if (!is_number || number < 1 || (number > 2 && number < 4096)) {
    refuse_export("stream is ", nb::repr(stream).c_str(),
                  " but must be a CUDA stream's handle, 1 for",
                  " the legacy default stream, 2 for the thread's own, or -1.");
  }
  return reinterpret_cast<void*>(number == 1 ? 0 : number);
}

// It shares the memory where it can, unless it `copies`.
Array moved(nb::handle self, DLDevice device, bool copies) {
  const Array& array = nb::cast<const Array&>(self);
  if (!copies && same_device(array.tensor.device, device)) return array;
  Call call("to", array.tensor.device);
  Tensor tensor = call.tensor("the array", self);
  if (find_streams(tensor.device) && !same_device(tensor.device, device)) {
    tensor = call.run([&] { return to_host(tensor); });
    if (!find_streams(device)) return Array(to_device(tensor, device));
  }
  Call arrival("to", device);
  return Array((find_streams(tensor.device) ? call : arrival).run([&] {
    return copies ? copy_to(tensor, device) : to_device(tensor, device);
  }));
}

nb::object export_capsule(nb::handle_t<Array> self, nb::handle stream, Pair max_version,
                          Pair dl_device, std::optional<bool> copy) {
  const Tensor& tensor = nb::cast<const Array&>(self).tensor;
  DLDevice device = tensor.device;
  if (dl_device) {
    const auto [type, index] = *dl_device;
    device = canonical({static_cast<DLDeviceType>(type), index});
    if (*dl_device != std::pair<int, int>(device.device_type, device.device_id) ||
        !is_available(device)) {
      refuse_export("the array is on ", device_text(tensor.device),
                    " and cannot go to the device (", type, ", ", index, ").");
    }
  }
  const std::optional<void*> consumer =
      consumer_stream(stream, find_streams(device) ? device : tensor.device);
  const bool movable =
      same_device(device, tensor.device) || (device.device_type == kDLCPU && host_view(tensor));
  if (!movable && copy == false) {
    refuse_export("the array needs a copy to reach ", device_text(device), ". Allow one.");
  }
  const bool versioned = max_version && max_version->first >= 1;
  const bool unprotected = tensor.read_only && !versioned;
  if (unprotected && copy == false) {
    refuse_export("a legacy capsule cannot say that this array is read-only. ",
                  "Pass max_version=(1, 0), or allow a copy.");
  }
  // torch ends the process when it is handed a negative stride.
  const bool reversed = std::any_of(tensor.strides.begin(), tensor.strides.begin() + tensor.ndim,
                                    [](int64_t stride) { return stride < 0; });
  const bool copied = copy.value_or(unprotected || reversed || !movable);
  const Array result = moved(self, device, copied);
  if (result.ready) {
    consumer ? result.ready->lend(result.tensor, *consumer)
             : get_streams(device).note_foreign_use(result.tensor, true);
  }
  return make_capsule(result.tensor, versioned, copied);
}

const char* buffer_format(DType dtype) {
  constexpr std::pair<DType, const char*> kCodes[] = {
      {kFloat32, "f"},
      {kFloat16, "e"},
      {kFloat64, "d"},
      {kBool, "?"},
      {kInt8, "b"},
      {{kDLInt, 16}, "h"},
      {kInt32, "i"},
      {{kDLInt, 64}, sizeof(long) == 8 ? "l" : "q"},
      {kUInt8, "B"},
      {{kDLUInt, 16}, "H"},
      {{kDLUInt, 32}, "I"},
      {{kDLUInt, 64}, sizeof(long) == 8 ? "L" : "Q"},
      {{kDLComplex, 64}, "Zf"},
      {{kDLComplex, 128}, "Zd"}};
  for (const auto& [known, code] : kCodes) {
    if (known == dtype) return code;
  }
  return nullptr;
}

// The buffer protocol is numpy's quickest way in, and keeps the array writable in every version.
int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const auto refuse = [](const char* reason) {
    PyErr_SetString(PyExc_BufferError, reason);
    return -1;
  };
  if (!nb::inst_ready(self)) return refuse("the array is not initialized");
  // An array's place in its buffer was checked when it was made, so this does not throw.
  const std::optional<Tensor> on_host = host_view(nb::inst_ptr<Array>(self)->tensor);
  if (!on_host) return refuse("the array is in the GPU's own memory");
  const Tensor& tensor = *on_host;
  const char* const format = buffer_format(tensor.dtype);
  if (!format) return refuse("the buffer protocol has no code for this array's dtype");
  if (flags & PyBUF_WRITABLE && tensor.read_only) return refuse("the array is read-only");
  auto* const sizes = static_cast<Py_ssize_t*>(PyMem_Malloc(2 * tensor.ndim * sizeof(Py_ssize_t)));
  if (!sizes) return PyErr_NoMemory(), -1;
  const int64_t item = tensor.dtype.bytes();
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    sizes[axis] = tensor.shape[axis];
    sizes[tensor.ndim + axis] = tensor.strides[axis] * item;
  }
  *view = {.buf = tensor.data ? static_cast<void*>(tensor.bytes()) : sizes,
           .len = tensor.size() * item,
           .itemsize = item,
           .readonly = tensor.read_only,
           .ndim = tensor.ndim,
           .format = flags & PyBUF_FORMAT ? const_cast<char*>(format) : nullptr,
           .shape = sizes,
           .strides = sizes + tensor.ndim,
           .internal = sizes};
  const auto wants = [flags](int request) { return (flags & request) == request; };
  const char order = wants(PyBUF_F_CONTIGUOUS)                            ? 'F'
                     : wants(PyBUF_ANY_CONTIGUOUS)                        ? 'A'
                     : wants(PyBUF_C_CONTIGUOUS) || !wants(PyBUF_STRIDES) ? 'C'
                                                                          : 0;
  if (order && !PyBuffer_IsContiguous(view, order)) {
    PyMem_Free(sizes);
    return refuse("the array is not contiguous");
  }
  if (!wants(PyBUF_STRIDES)) view->strides = nullptr;
  if (!wants(PyBUF_ND)) view->shape = nullptr, view->ndim = 1;
  view->obj = Py_NewRef(self);
  return 0;
}

void release_buffer(PyObject*, Py_buffer* view) { PyMem_Free(view->internal); }

nb::tuple shape_of(const Array& array) {
  nb::list sizes;
  for (int axis = 0; axis < array.tensor.ndim; ++axis) sizes.append(array.tensor.shape[axis]);
  return nb::tuple(sizes);
}

Array take_usable_array(const char* operation, const char* name, nb::handle object) {
  Array array = take_array(operation, name, object);
  try {
    check_available(array.tensor.device);
  } catch (const DeviceError& error) {
    fail<DeviceError>(operation, ": ", name, " is on ", device_text(array.tensor.device), ", but ",
                      error.what(), " Move it to the CPU first.");
  }
  if (!array.tensor.data && array.tensor.size() > 0) fail(operation, ": ", name, " has no data.");
  host_view(array.tensor);  // refuses one that is not within its buffer
  return array.ready ? array : Array(std::move(array.tensor), array.from_torch);
}

}  // namespace

Array take_array(const char* operation, const char* name, nb::handle object) {
  if (auto tensor = take_torch_tensor(object)) {
    Array array;  // a call works in torch's stream, so it has nothing to wait for
    array.tensor = std::move(*tensor);
    array.from_torch = true;
    return array;
  }
  if (nb::isinstance<Array>(object)) return nb::cast<const Array&>(object);
  if (auto tensor = take_numpy_array(object)) return Array(std::move(*tensor));
  return nb::cast<const Array&>(frameworks("to_array")(operation, name, object));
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
            if (same_device(device, nb::cast<const Array&>(self).tensor.device))
              return nb::borrow(self);
            return nb::cast(moved(self, device, false));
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
          "dtype"_a = nb::none(), "copy"_a = nb::none())
      .def("__repr__", [](const Array& self) {
        return text("kvx.Array(shape=", shape_text(self.tensor),
                    ", dtype=", self.tensor.dtype.name(),
                    ", device=", device_text(self.tensor.device), ")");
      });

  module.def("take_array", take_usable_array, "operation"_a, "name"_a, "x"_a.none());
  module.def(
      "from_capsule",
      [](nb::handle capsule, bool read_only, bool from_torch) {
        Array array{consume_capsule(capsule), from_torch};
        array.tensor.read_only |= read_only;
        return array;
      },
      "capsule"_a.none(), "read_only"_a, "from_torch"_a);
  module.def("retyped", [](Array array, uint8_t code) {
    array.tensor.dtype.code = code;
    return array;
  });
  module.def("swap_middle_axes", [](nb::handle object) {
    Array array = take_usable_array("update", "a tensor", object);
    array.tensor.swap_axes(1, 2);
    return array;
  });
}

}  // namespace kvx::python
