#include "bindings/call.h"

#include <algorithm>
#include <string>
#include <string_view>

#include "backend/devices.h"
#include "base/message.h"

namespace kvx::python {
namespace {

std::string brief(nb::handle value) {
  return nb::str(nb::module_::import_("reprlib").attr("repr")(value)).c_str();
}

// Invalid for what is neither a sequence nor a tensor with an axis.
nb::object as_list(nb::handle values) {
  nb::object items = nb::borrow(values);
  if (nb::isinstance<Array>(values)) items = values.attr("__array__")();
  if (nb::hasattr(items, "tolist")) items = items.attr("tolist")();
  return PySequence_Check(items.ptr()) && !nb::isinstance<nb::str>(items) ? items : nb::object();
}

std::string entry_name(const char* name, size_t place) {
  return std::string(name) + "[" + std::to_string(place) + "]";
}

}  // namespace

void Call::refuse(const char* name, nb::handle value, const char* wanted) const {
  PyErr_Clear();
  fail<TypeError>(operation_, ": ", name, " is ", brief(value), " but must be ", wanted, ".");
}

int64_t Call::integer(const char* name, nb::handle value) const {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid() || PyBool_Check(value.ptr())) refuse(name, value, "an integer");
  int overflow = 0;
  const int64_t result = PyLong_AsLongLongAndOverflow(index.ptr(), &overflow);
  if (overflow) fail(operation_, ": ", name, " is ", brief(value), ", far beyond any limit.");
  return result;
}

std::vector<int64_t> Call::integers(const char* name, nb::handle values) const {
  const nb::object items = as_list(values);
  if (!items.is_valid()) refuse(name, values, "a list or a 1-D tensor of integers");
  const std::string entry = std::string("an entry of ") + name;
  std::vector<int64_t> result;
  result.reserve(nb::len(items));
  for (nb::handle item : items) result.push_back(integer(entry.c_str(), item));
  return result;
}

std::vector<std::vector<int64_t>> Call::integer_lists(const char* name, nb::handle lists) const {
  const nb::object items = as_list(lists);
  if (!items.is_valid()) refuse(name, lists, "one list of integers for each sequence");
  std::vector<std::vector<int64_t>> result;
  for (nb::handle item : items)
    result.push_back(integers(entry_name(name, result.size()).c_str(), item));
  return result;
}

Tensor Call::tensor(const char* name, nb::handle value, DLDevice reader) {
  Array array = take_array(operation_, name, value);
  uses_torch_ |= array.from_torch;
  const DLDevice own = array.tensor.device;
  // MLX puts every array on Apple's GPU, which shares its memory with the CPU.
  if (!find_streams(own))
    return is_host(reader) ? to_host_if_shared(std::move(array.tensor)) : std::move(array.tensor);
  if (is_host(device_)) device_ = own;
  if (same_device(own, device_)) {
    borrowed_.owners.push_back(array.tensor.owner);
    if (array.ready) borrowed_.points.push_back(array.ready);
  }
  return std::move(array.tensor);
}

std::vector<Tensor> Call::tensors(const char* name, nb::handle values, bool stacked) {
  std::vector<Tensor> result;
  if (PyList_Check(values.ptr()) || PyTuple_Check(values.ptr())) {
    result.reserve(nb::len(values));
    for (nb::handle item : values)
      result.push_back(tensor(entry_name(name, result.size()).c_str(), item));
    return result;
  }
  if (!stacked) refuse(name, values, "a list of tensors");
  const Tensor stack = tensor(name, values);
  if (stack.ndim == 0) refuse(name, values, "a list of tensors, or a stack of them");
  Tensor slice = stack;
  --slice.ndim;
  std::shift_left(slice.shape.begin(), slice.shape.end(), 1);
  std::shift_left(slice.strides.begin(), slice.strides.end(), 1);
  result.assign(stack.shape[0], slice);
  for (int64_t i = 0; i < stack.shape[0]; ++i) {
    result[i].byte_offset += i * stack.strides[0] * stack.dtype.bytes();
  }
  return result;
}

Tensor Call::indices(const char* name, nb::handle value) {
  PyObject* const object = value.ptr();
  if (!PyList_Check(object) && !PyTuple_Check(object) && !PyRange_Check(object))
    return tensor(name, value, {kDLCPU, 0});
  try {
    return tensor(name, nb::module_::import_("numpy").attr("asarray")(value));
  } catch (const nb::python_error&) {
    refuse(name, value, "integers, in rows of equal length");
  }
}

std::optional<Tensor> Call::optional_host_indices(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  Call own(operation_);
  const Tensor given = own.indices(name, value);
  return find_streams(given.device) ? own.run([&] { return to_host(given); }) : given;
}

bool Call::flag(const char* name, nb::handle value) const {
  const bool is_flag = PyLong_Check(value.ptr()) ||
                       std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.bool");
  if (!is_flag) refuse(name, value, "True or False");
  return PyObject_IsTrue(value.ptr());
}

std::optional<double> Call::optional_number(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) refuse(name, value, "a number");
  return number;
}

}  // namespace kvx::python
