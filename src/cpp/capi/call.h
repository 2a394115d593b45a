// One call of the C ABI: its arguments, its results, and the line that no exception crosses.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "backend/devices.h"
#include "base/message.h"
#include "capi/handles.h"
#include "kvx/kvx.h"
#include "kvx/options.h"

namespace kvx::capi {

class Call {
 public:
  // Runs body(call) with the host's threads and streams, and turns what it throws into a status.
  template <class Body>
  static kvx_status run(const char* function, const Body& body) noexcept {
    return run(
        function, [](const void* own, const Call& call) { (*static_cast<const Body*>(own))(call); },
        &body);
  }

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
  std::optional<Tensor> optional_tensor(const char* name, const DLTensor* given) const {
    return given ? std::optional(tensor(name, given)) : std::nullopt;
  }
  // A caller's struct of any version: an older one's missing fields are zeros.
  template <class Options>
  Options options(const char* name, const Options* given) const {
    Options own{};
    const size_t size = required(name, given).size;
    check_size(name, size, sizeof own);
    check_rest_is_zero(name,
                       std::span(reinterpret_cast<const char*>(given), size).subspan(sizeof own));
    std::memcpy(&own, given, sizeof own);
    return own;
  }
  // A caller's struct to fill, with zeros for the fields of later versions.
  template <class Results>
  void clear(const char* name, Results* given) const {
    const size_t size = required(name, given).size;
    check_size(name, size, sizeof *given);
    std::memset(given, 0, size);
    given->size = size;
  }
  // Every struct is still in its first version, so none may be smaller.
  void check_size(const char* name, size_t size, size_t known) const;
  SparseOptions sparse(const kvx_sparse_options* given) const;

  template <class Handle>
  auto object(Handle* handle) const {
    return std::static_pointer_cast<typename Kind<Handle>::Object>(
        find_handle(function_, handle, Kind<Handle>::kName, false));
  }
  template <class Handle>
  auto take(Handle* handle) const {
    return std::static_pointer_cast<typename Kind<Handle>::Object>(
        handle ? find_handle(function_, handle, Kind<Handle>::kName, true) : nullptr);
  }
  // Sets the result to make()'s object, or to null if that throws.
  template <class Handle, class Make>
  void create(Handle** result, const Make& make) const {
    required("the result", result) = nullptr;
    *result = static_cast<Handle*>(
        add_handle(std::make_shared<typename Kind<Handle>::Object>(make()), Kind<Handle>::kName));
  }
  // The same for make()'s array of optional tensors: all are set, or none.
  template <class Make>
  void give(std::initializer_list<kvx_tensor**> results, const Make& make) const {
    for (kvx_tensor** result : results) required("a result", result) = nullptr;
    lend_all(results, make());
  }

  const char* function() const { return function_; }

 private:
  static kvx_status run(const char* function, void (*invoke)(const void*, const Call&),
                        const void* body) noexcept;
  explicit Call(const char* function) : function_(function) {}

  [[noreturn]] void refuse_null(const char* name) const;
  void check_count(const char* name, int64_t count, const void* items) const;
  void check_rest_is_zero(const char* name, std::span<const char> rest) const;
  static void lend_all(std::initializer_list<kvx_tensor**> results,
                       std::span<const std::optional<Tensor>> tensors);

  const char* const function_;
};

template <class... Each>
std::array<std::optional<Tensor>, sizeof...(Each)> tensors(const Each&... each) {
  return {each...};
}

inline const Tensor* pointer(const std::optional<Tensor>& tensor) {
  return tensor ? &*tensor : nullptr;
}

inline std::optional<int64_t> unless_all(int64_t value) {
  return value == KVX_ALL ? std::nullopt : std::optional(value);
}

// The arguments of attention, which point into this. `cached` is the cache's own sparse options.
class AttendArguments {
 public:
  AttendArguments(const Call& call, const DLTensor* q, const DLTensor* out,
                  const kvx_attend_options* given, const std::optional<SparseOptions>& cached = {});
  AttendArguments(const AttendArguments&) = delete;

  // For kvx::ops, which takes Metal's shared buffers as host memory.
  void move_to_host();

  Tensor queries;
  AttendOptions options;

 private:
  std::optional<Tensor> out_, k_, v_, mask_, positions_, sink_logits_, lse_, blocks_;
};

}  // namespace kvx::capi
