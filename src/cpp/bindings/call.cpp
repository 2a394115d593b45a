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

bool is_list_or_tuple(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

// Returns a Python sequence as it is, and a tensor as a list. For anything else, and for a tensor
// with no axis, the result is not valid.
nb::object as_list(nb::handle values) {
  nb::object items = nb::borrow(values);
  if (nb::isinstance<Array>(values)) items = values.attr("__array__")();
  if (nb::hasattr(items, "tolist")) items = items.attr("tolist")();
  if (!PySequence_Check(items.ptr()) || nb::isinstance<nb::str>(items)) return nb::object();
  return items;
}

std::vector<Tensor> slices_along_first_axis(const Tensor& stack) {
  Tensor first = stack;
  --first.ndim;
  std::shift_left(first.shape.begin(), first.shape.end(), 1);
  std::shift_left(first.strides.begin(), first.strides.end(), 1);
  std::vector<Tensor> slices(stack.shape[0], first);
  for (int64_t i = 0; i < stack.shape[0]; ++i) {
    slices[i].byte_offset += i * stack.strides[0] * stack.dtype.bytes();
  }
  return slices;
}

// torch reuses a tensor's memory only in the stream that it was made in, and so after kvx's work.
bool is_ordered_by_torch(const Array& array) {
  const int device = array.tensor.device.device_id;
  return array.from_torch && current_stream(device) == torch_stream(device);
}

std::string entry_name(const char* name, size_t place) {
  return std::string(name) + "[" + std::to_string(place) + "]";
}

}  // namespace

void Call::refuse(const char* name, nb::handle value, const char* wanted) const {
  PyErr_Clear();
  fail<TypeError>(operation_, ": ", name, " is ", brief(value), " but must be ", wanted, ".");
}

bool Call::flag(const char* name, nb::handle value) const {
  const bool is_flag = PyLong_Check(value.ptr()) ||
                       std::string_view(Py_TYPE(value.ptr())->tp_name).starts_with("numpy.bool");
  if (!is_flag) refuse(name, value, "True or False");
  return PyObject_IsTrue(value.ptr());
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
  for (nb::handle item : items) {
    const std::string entry = entry_name(name, result.size());
    result.push_back(integers(entry.c_str(), item));
  }
  return result;
}

Tensor Call::take_tensor(const char* name, nb::handle value, DLDevice reader, Memory memory) {
  return give_to(reader, take_checked(name, value, memory), value);
}

Array Call::take_checked(const char* name, nb::handle value, Memory memory) const {
  Array array = take_array(operation_, name, value, memory);
  if (memory == Memory::kOwn && array.is_copy && array.tensor.size() > 0) {
    fail(operation_, ": ", name, " reaches kvx only as a copy, but the call must work in its own",
         " memory. Pass a plain numpy array or torch tensor, not a lazily negated or conjugated",
         " view, nor one whose __dlpack__ copies.");
  }
  return array;
}

Tensor Call::give_to(DLDevice reader, Array array, nb::handle value) {
  uses_torch_ |= array.from_torch;
  const DLDevice place = array.tensor.device;
  if (is_host(place)) return std::move(array.tensor);
  if (find_streams(place)) {
    if (is_host(device_)) device_ = place;
    if (same_device(place, device_)) {
      // An Array that the caller has kept may come from another of torch's streams.
      const bool was_kept = array.latest_use && nb::isinstance<Array>(value);
      if (was_kept || !is_ordered_by_torch(array))
        gpu_arguments_.owners.push_back(array.tensor.owner);
      if (array.latest_use) gpu_arguments_.latest_uses.push_back(array.latest_use);
    }
  } else if (!is_shared_gpu(place)) {
    // The call will refuse it.
  } else if (is_host(reader)) {
    if (array.awaits_torch) finish_torch_work();
    finish_unawaited_calls();
    // MLX puts every array on Apple's GPU, which shares its memory with the CPU.
    return to_host(array.tensor);
  } else if (array.awaits_torch) {
    shared_arguments_.has_torch_tensors = true;
  } else {
    shared_arguments_.other_owners.push_back(array.tensor.owner);
  }
  return std::move(array.tensor);
}

std::vector<Tensor> Call::pools(const Named& values, Memory memory, bool is_heavy) {
  std::vector<Array> arrays;
  arrays.reserve(values.size());
  for (const auto& [name, value] : values)
    arrays.push_back(take_checked(name.c_str(), value, memory));
  const auto is_shared = [](const Array& array) { return is_shared_gpu(array.tensor.device); };
  if (!arrays.empty() && (is_heavy || asks_for_no_wait()) &&
      std::ranges::all_of(arrays, is_shared)) {
    device_ = arrays[0].tensor.device;
  }
  std::vector<Tensor> tensors;
  tensors.reserve(values.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    tensors.push_back(give_to(device_, std::move(arrays[i]), values[i].second));
  }
  return tensors;
}

Call::Named Call::entries(const char* name, nb::handle values) const {
  if (!is_list_or_tuple(values)) refuse(name, values, "a list of tensors");
  Named named;
  for (nb::handle item : values) named.emplace_back(entry_name(name, named.size()), item);
  return named;
}

std::vector<Tensor> Call::tensor_list_or_stack(const char* name, nb::handle values, bool is_first) {
  const bool is_stack = !is_list_or_tuple(values);
  const Named named = is_stack ? Named{{name, values}} : entries(name, values);
  std::vector<Tensor> tensors;
  if (is_first) {
    tensors = pools(named, Memory::kAny);
  } else {
    for (const auto& [entry, value] : named) tensors.push_back(tensor(entry.c_str(), value));
  }
  if (!is_stack) return tensors;
  if (tensors[0].ndim == 0) refuse(name, values, "a list of tensors, or a stack of them");
  return slices_along_first_axis(tensors[0]);
}

Tensor Call::indices(const char* name, nb::handle value) {
  const bool is_list = is_list_or_tuple(value) || PyRange_Check(value.ptr());
  if (!is_list) return take_tensor(name, value, kHost, Memory::kAny);
  try {
    return tensor(name, nb::module_::import_("numpy").attr("asarray")(value));
  } catch (const nb::python_error&) {
    refuse(name, value, "integers, in rows of equal length");
  }
}

Tensor Call::host_indices(const char* name, nb::handle value) const {
  // The copy is a call of its own, so that these indices do not move this one to their GPU.
  Call download(operation_);
  const Tensor given = download.indices(name, value);
  if (is_host(given.device) || !has_backend(given.device)) return given;
  return download.run([&] { return to_host(given); });
}

std::optional<double> Call::optional_number(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) refuse(name, value, "a number");
  return number;
}

std::optional<int64_t> Call::optional_integer(const char* name, nb::handle value) const {
  if (value.is_none()) return std::nullopt;
  return integer(name, value);
}

std::optional<std::vector<int64_t>> Call::optional_integers(const char* name,
                                                            nb::handle values) const {
  if (values.is_none()) return std::nullopt;
  return integers(name, values);
}

std::optional<Tensor> Call::optional_tensor(const char* name, nb::handle value, Memory memory) {
  if (value.is_none()) return std::nullopt;
  return tensor(name, value, memory);
}

std::optional<Tensor> Call::optional_indices(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  return indices(name, value);
}

nb::object to_python(std::optional<Tensor> tensor) {
  if (!tensor) return nb::none();
  return nb::cast(Array{std::move(*tensor)});
}

}  // namespace kvx::python
