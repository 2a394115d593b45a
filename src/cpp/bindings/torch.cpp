#include "bindings/torch.h"

#include <dlfcn.h>

#include <atomic>

#include "backend/devices.h"
#include "base/fork_safe_mutex.h"
#include "base/threads.h"
#include "bindings/array.h"
#include "bindings/capsule.h"

namespace kvx::python {
namespace {

// Runs kernels on the OpenMP threads that torch has started.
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
    if (team == 1 || (team < threads && threads_were_set())) return false;
    // The whole team runs, as a smaller one makes the runtime end threads that torch then restarts.
    parallel_(work, argument, /*threads=*/0, /*flags=*/0);
    return true;
  }

 private:
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  Parallel parallel_ = nullptr;
  int (*team_size_)() = nullptr;
};

// connect_torch sets these three once, and they are never freed.
PyObject* tensor_type = nullptr;
const DLPackExchangeAPI* exchange = nullptr;
std::atomic<ThreadHost*> host = nullptr;

// GNU OpenMP waits for ever in a child for the threads that only its parent has.
const ForkDetector importing_process;
// Until torch has shown a CUDA tensor, asking for its stream would make it open the GPU.
bool uses_cuda = false;
// The first MPS tensor takes the slow path, which checks torch's version.
bool uses_mps = false;

const DLPackExchangeAPI* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  auto* header = static_cast<DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  return reinterpret_cast<const DLPackExchangeAPI*>(header);
}

// Returns whether this torch has DLPack's C exchange API. `library` is the path of torch._C.
bool connect_torch(nb::handle type, nb::bytes library) {
  if (!tensor_type) {
    exchange = find_exchange_api(type);
    tensor_type = type.inc_ref().ptr();
    auto openmp = std::make_unique<OpenMpHost>();
    if (openmp->connect(library.c_str())) host = openmp.release();
  }
  return exchange != nullptr;
}

nb::object on_host(nb::handle_t<Array> array) {
  if (is_host(nb::cast<const Array&>(array).tensor.device)) return nb::borrow(array);
  return array.attr("to")("cpu");
}

nb::object to_torch(const Array& array) {
  if (!exchange) throw std::invalid_argument("this torch has no DLPack exchange API");
  if (array.latest_use) {
    uses_cuda = true;
    array.latest_use->hand_to_stream(array.tensor, torch_stream(array.tensor.device.device_id));
  }
  DLManagedTensorVersioned* const managed = export_versioned(array.tensor, /*copied=*/false);
  void* object = nullptr;
  if (exchange->managed_tensor_to_py_object_no_sync(managed, &object) != 0) {
    throw nb::python_error();
  }
  return nb::steal(static_cast<PyObject*>(object));
}

// DLPack cannot say that a tensor is lazily conjugated or negated. Only complex tensors and their
// imaginary parts can be, and an imaginary part has no stride of 1.
bool may_be_lazy_view(const Tensor& tensor) {
  if (tensor.dtype.code == kDLComplex) return true;
  if (tensor.dtype.code != kDLFloat) return false;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.strides[axis] == 1 && tensor.shape[axis] > 1) return false;
  }
  return true;
}

bool is_negated(nb::handle tensor) {
  static PyObject* const method = PyUnicode_InternFromString("is_neg");
  const nb::object answer = nb::steal(PyObject_CallMethodNoArgs(tensor.ptr(), method));
  if (!answer.is_valid()) PyErr_Clear();  // a tensor that cannot say has no such views
  return answer.ptr() == Py_True;
}

}  // namespace

std::optional<Tensor> take_torch_tensor(nb::handle object, bool is_written) {
  if (!exchange || object.type().ptr() != tensor_type) return std::nullopt;
  DLManagedTensorVersioned* managed = nullptr;
  if (exchange->managed_tensor_from_py_object_no_sync(object.ptr(), &managed) != 0) {
    // The slow path, through `__dlpack__`, meets the same error and explains it.
    PyErr_Clear();
    return std::nullopt;
  }
  const bool is_copy = managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED;
  Tensor tensor = adopt(managed);
  // as_strided can give a negated view any strides, so a destination is worth asking torch.
  if (is_written && (is_copy || is_negated(object))) return std::nullopt;
  if (!is_host(tensor.device) && !(uses_mps && is_shared_gpu(tensor.device))) {
    if (!find_streams(tensor.device)) return std::nullopt;
    uses_cuda = true;
    // If kvx works in another stream than torch, the slow path has to order the two.
    const int device = tensor.device.device_id;
    if (current_stream(device) != torch_stream(device)) return std::nullopt;
  }
  // The slow path resolves such a view.
  if (may_be_lazy_view(tensor)) return std::nullopt;
  return tensor;
}

void* torch_stream(int device) {
  if (!uses_cuda) return nullptr;
  if (!exchange) {
    const nb::object stream =
        nb::module_::import_("torch").attr("cuda").attr("current_stream")(device);
    return reinterpret_cast<void*>(nb::cast<uintptr_t>(stream.attr("cuda_stream")));
  }
  void* stream = nullptr;
  const DLDeviceType type = cuda_device(device).device_type;
  if (exchange->current_work_stream(type, device, &stream) != 0) throw nb::python_error();
  return stream;
}

bool empty_torch_cache() {
  const nb::object torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  if (torch.is_none() || !nb::cast<bool>(torch.attr("cuda").attr("is_initialized")())) return false;
  torch.attr("cuda").attr("empty_cache")();
  return true;
}

ThreadHost* torch_threads() { return importing_process.is_in_child() ? nullptr : host.load(); }

void bind_torch(nb::module_& module) {
  module.def("follow_torch_streams", [] { uses_cuda = true; });
  module.def("take_mps_tensors", [] { uses_mps = true; });
  module.def("connect_torch", connect_torch);
  module.def("to_torch", [](nb::handle_t<Array> array) {
    const nb::object moved = on_host(array);
    return to_torch(nb::cast<const Array&>(moved));
  });
  module.def("to_torch_on_gpu", to_torch);
  // torch.compile traces a property whose getter is Python, but runs one that looks like C.
  module.def("opaque_getter",
             [](nb::callable getter) { return nb::steal(PyInstanceMethod_New(getter.ptr())); });
}

}  // namespace kvx::python
