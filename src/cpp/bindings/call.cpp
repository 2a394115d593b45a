#include "bindings/call.h"

#include <string_view>

#include "core/message.h"

namespace kvx::python {
namespace {

std::string brief(nb::handle value) {
  return nb::str(nb::module_::import_("reprlib").attr("repr")(value)).c_str();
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
  nb::object items = nb::borrow(values);
  if (nb::hasattr(values, "tolist")) {
    items = values.attr("tolist")();
  } else if (nb::isinstance<Array>(values)) {
    items = values.attr("__array__")().attr("tolist")();
  }
  if (!PySequence_Check(items.ptr()) || nb::isinstance<nb::str>(items)) {
    refuse(name, values, "a list or a 1-D tensor of integers");
  }
  const std::string entry = std::string("an entry of ") + name;
  std::vector<int64_t> result;
  result.reserve(nb::len(items));
  for (nb::handle item : items) result.push_back(integer(entry.c_str(), item));
  return result;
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
