// The parts of kvx._core, which is the C++ API one to one. python/kvx/_core.pyi describes it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <functional>
#include <utility>

#include "bindings/call.h"
#include "bindings/dealloc.h"
#include "cache/private_api.h"

namespace kvx::python {

using namespace nb::literals;
using core::device_of;

// An argument that Call checks and converts.
using Object = nb::handle;

// Only the result's type is used, so this has no body.
template <class Result, class... Parameters>
std::integral_constant<size_t, sizeof...(Parameters)> count_parameters(
    const std::function<Result(Parameters...)>&);

// Binds a function or a method whose arguments may all be None. Without that, nanobind would refuse
// None with a list of signatures, before Call could say what is wrong.
template <class Scope, class Function>
void define(Scope& scope, const char* name, Function function) {
  constexpr size_t kParameters = decltype(count_parameters(std::function(function)))::value;
  constexpr bool kHasSelf = !std::is_same_v<Scope, nb::module_>;
  const auto annotation = [](size_t /*index*/) { return nb::arg().none(); };
  const auto bind = [&]<size_t... Index>(std::index_sequence<Index...>) {
    scope.def(name, function, annotation(Index)...);
  };
  bind(std::make_index_sequence<kParameters - kHasSelf>());
}

// Binds a method that has no arguments and uses no stream, but may wait.
template <class Target, class Method>
void define_waiting(nb::class_<Target>& type, const char* name, Method method) {
  type.def(name,
           [=](Target& self) { return Call(name).run([&] { return std::invoke(method, self); }); });
}

// Binds a method whose only argument is an integer. `argument` is what errors call it.
template <class Target, class Method>
void define_with_integer(nb::class_<Target>& type, const char* name, const char* argument,
                         Method method) {
  define(type, name, [=](Target& self, Object value) {
    const Call call(name, device_of(self));
    const int64_t number = call.integer(argument, value);
    return call.run([&] { return method(self, number); });
  });
}

void bind_options(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_sequence(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_deferred(nb::module_& module);
void bind_ops(nb::module_& module);
void bind_persist(nb::module_& module);
void bind_xla(nb::module_& module);

}  // namespace kvx::python
