#include "bindings/torch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "bindings/array.h"
#include "bindings/capsule.h"
#include "core/devices.h"
#include "cpu/threads.h"

namespace kvx::python {
namespace {

class OpenMpHost final : public ThreadHost {
 public:
  // Finds the runtime among the libraries that `path`, which is loaded, depends on.
  bool connect(const char* path) {
    void* const library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    parallel_ = reinterpret_cast<Parallel>(dlsym(library, "GOMP_parallel"));
    team_size_ = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_max_threads"));
    return parallel_ && team_size_;
  }

  bool run(int threads, void (*work)(void*), void* argument) noexcept override {
    const int team = team_size_();
    if (team == 1 || (team < threads && cpu::threads_were_set())) return false;
    // Always the whole team: a smaller one makes the runtime end threads that torch then restarts.
    parallel_(work, argument, 0, 0);
    return true;
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int (*team_size_)() = nullptr;
};

PyObject* tensor_type = nullptr;  // kept for good
const DLPackExchangeAPI* exchange = nullptr;
std::atomic<ThreadHost*> host = nullptr;
std::atomic<bool> forked = false;

const DLPackExchangeAPI* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

bool connect_torch(nb::handle type, nb::bytes library) {
  if (!tensor_type) {
    exchange = find_exchange_api(type);
    tensor_type = type.inc_ref().ptr();
    if (auto* openmp = new OpenMpHost; openmp->connect(library.c_str())) host = openmp;
  }
  return exchange != nullptr;
}

nb::object to_torch(const Array& array) {
  if (!exchange) throw std::invalid_argument("this torch has no DLPack exchange API");
  void* object = nullptr;
  if (exchange->managed_tensor_to_py_object_no_sync(lend(to_host(array.tensor), false), &object) !=
      0) {
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

}  // namespace

std::optional<Tensor> take_torch_tensor(nb::handle object) {
  if (!exchange || object.type().ptr() != tensor_type) return std::nullopt;
  DLManagedTensorVersioned* managed = nullptr;
  if (exchange->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
    PyErr_Clear();  // the slow path explains it
    return std::nullopt;
  }
  Tensor tensor = adopt(managed);
  if (tensor.device.device_type == kDLMetal) return std::nullopt;  // the slow path waits for MPS
  // DLPack cannot say that a tensor is lazily conjugated or negated. Only complex tensors and their
  // imaginary parts are, and those have no stride of 1. The slow path resolves them.
  bool has_unit_stride = tensor.dtype.code != kDLFloat;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    has_unit_stride |= tensor.strides[axis] == 1 && tensor.shape[axis] > 1;
  }
  if (tensor.dtype.code == kDLComplex || !has_unit_stride) return std::nullopt;
  return tensor;
}

ThreadHost* torch_threads() { return forked ? nullptr : host.load(); }

void bind_torch(nb::module_& module) {
  // GNU OpenMP waits for ever in a child for the threads that only its parent has.
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  module.def("connect_torch", connect_torch);
  module.def("to_torch", to_torch);
}

}  // namespace kvx::python
