// The parts of kvx._core, which is the C++ API one to one. python/kvx/_core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/call.h"
#include "cache/private_api.h"

namespace kvx::python {

using Object = nb::handle;
using Unlocked = nb::call_guard<ReleasedGil>;

using core::device_of;

// Lets `Count` arguments be None, so that Call is the one to refuse it.
template <size_t Count, class Scope, class Function>
void define(Scope& scope, const char* name, Function function) {
  [&]<size_t... Index>(std::index_sequence<Index...>) {
    scope.def(name, function, (static_cast<void>(Index), nb::arg().none())...);
  }(std::make_index_sequence<Count>{});
}

// Binds a method whose only argument is an integer.
template <class Target, class Method>
void define_with_integer(nb::class_<Target>& type, const char* name, const char* argument,
                         Method method) {
  define<1>(type, name, [=](Target& self, Object value) {
    const Call call(name, device_of(self));
    const int64_t number = call.integer(argument, value);
    return call.run([&] { return method(self, number); });
  });
}

void bind_sequences(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_persist(nb::module_& module);

}  // namespace kvx::python
