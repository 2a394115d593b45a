// One call of the C ABI: its arguments, its results, and the line that no exception crosses.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "backend/devices.h"
#include "base/message.h"
#include "capi/handles.h"
#include "capi/structs.h"
#include "kvx/kvx.h"
#include "kvx/options.h"

namespace kvx::capi {

class Call {
 public:
  // Runs body(call) on the host's threads, and turns what it throws into a status.
  template <class Body>
  static kvx_status run(const char* function, const Body& body) noexcept {
    const auto invoke = [](const void* erased_body, const Call& call) {
      (*static_cast<const Body*>(erased_body))(call);
    };
    return run_erased(function, invoke, &body);
  }

  const char* function() const { return function_; }

  // These check and convert an argument. `name` is what an error calls it.

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (!pointer) refuse_null(name);
    return *pointer;
  }

  std::string string(const char* name, const char* characters) const {
    return &required(name, characters);
  }

  template <class T>
  std::span<const T> list(const char* name, const T* items, int64_t count) const {
    check_count(name, count, items);
    return {items, static_cast<size_t>(count)};
  }

  Tensor tensor(const char* name, const DLTensor* given) const;
  std::optional<Tensor> optional_tensor(const char* name, const DLTensor* given) const;

  // Reads an options struct of any version. The fields that it lacks come from `defaults`.
  template <class Options>
  Options options(const char* name, const Options* given, const Options& defaults) const {
    check_size(name, given);
    if (sets_unknown_field(given)) refuse_unknown_field(name);
    return read_struct(given, defaults);
  }

  template <class Options>
  Options optional_options(const char* name, const Options* given, const Options& defaults) const {
    return given ? options(name, given, defaults) : defaults;
  }

  SparseOptions sparse(const kvx_sparse_options* given) const;

  template <class Handle>
  auto object(Handle* handle) const {
    using Kind = HandleKind<Handle>;
    return std::static_pointer_cast<typename Kind::Object>(
        find_handle(function_, handle, Kind::kName));
  }

  // Ends a handle, and returns its object. A null handle gives null.
  template <class Handle>
  auto release(Handle* handle) const {
    using Kind = HandleKind<Handle>;
    return std::static_pointer_cast<typename Kind::Object>(
        remove_handle(function_, handle, Kind::kName));
  }

  // These deliver results. A result is null or zero if the call fails later.

  // Checks and zeros a struct that write_struct will fill.
  template <class Results>
  void clear_struct(const char* name, Results* results) const {
    check_size(name, results);
    write_struct(results, Results{});
  }

  // Sets the result to a new handle of the object that make() returns.
  template <class Handle, class Make>
  void return_handle(Handle** result, const Make& make) const {
    using Kind = HandleKind<Handle>;
    required("the result", result) = nullptr;
    auto made = std::make_shared<typename Kind::Object>(make());
    *result = static_cast<Handle*>(add_handle(std::move(made), Kind::kName));
  }

  // Sets the results to the tensor_list that make() returns: all of them, or none.
  template <class Make>
  void return_tensors(std::initializer_list<kvx_tensor**> results, const Make& make) const {
    for (kvx_tensor** result : results) required("a result", result) = nullptr;
    export_tensors(results, make());
  }

  // Sets the results to as many of the tensors as fit, and the rest to null.
  static void return_tensor_list(std::span<kvx_tensor*> results, std::span<const Tensor> tensors);

 private:
  explicit Call(const char* function) : function_(function) {}

  // The body is passed without its type, so that the library has the handlers only once.
  static kvx_status run_erased(const char* function, void (*invoke)(const void*, const Call&),
                               const void* body) noexcept;
  static void export_tensors(std::span<kvx_tensor** const> results,
                             std::span<const std::optional<Tensor>> tensors);

  template <class Struct>
  void check_size(const char* name, const Struct* given) const {
    if (!given) refuse_null(name);
    if (!is_possible_size<Struct>(given->size)) refuse_size(name, given->size, sizeof(Struct));
  }
  void check_count(const char* name, int64_t count, const void* items) const;
  [[noreturn]] void refuse_null(const char* name) const;
  [[noreturn]] void refuse_size(const char* name, size_t size, size_t latest_size) const;
  [[noreturn]] void refuse_unknown_field(const char* name) const;

  const char* const function_;
};

// Each argument is a tensor or an optional one.
template <class... Each>
std::array<std::optional<Tensor>, sizeof...(Each)> tensor_list(const Each&... each) {
  return {each...};
}

// C has no optionals, so one value of an argument or a field stands for none.
template <class T>
std::optional<T> unless(T value, std::type_identity_t<T> none) {
  if (value == none) return std::nullopt;
  return value;
}

}  // namespace kvx::capi
