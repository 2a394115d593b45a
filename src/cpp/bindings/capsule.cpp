#include "bindings/capsule.h"

#include <type_traits>

#include "base/dlpack_export.h"
#include "base/message.h"

namespace kvx::python {
namespace {

namespace nb = nanobind;

template <class Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <class Managed>
constexpr const char* kName = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsedName = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

template <class Managed>
Tensor adopt_managed(Managed* managed) {
  std::shared_ptr<Managed> owner(managed, [](Managed* held) {
    if (held->deleter) held->deleter(held);
  });
  bool read_only = false;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      fail<TypeError>("a tensor uses DLPack ", managed->version.major, ", but kvx knows version ",
                      DLPACK_MAJOR_VERSION, ". Upgrade kvx.");
    }
    read_only = managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY;
  }
  Tensor tensor(managed->dl_tensor);
  tensor.read_only = read_only;
  tensor.owner = std::move(owner);
  return tensor;
}

template <class Managed>
Tensor consume(PyObject* capsule) {
  auto* const managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName<Managed>));
  PyCapsule_SetName(capsule, kUsedName<Managed>);
  return adopt_managed(managed);
}

template <class Managed>
nb::object wrap(Managed* managed) {
  // A consumer renames the capsule, and then the deleter is its to call.
  PyObject* const capsule = PyCapsule_New(managed, kName<Managed>, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, kName<Managed>)) return;
    auto* const unused = static_cast<Managed*>(PyCapsule_GetPointer(self, kName<Managed>));
    const nb::error_scope pending_error;
    unused->deleter(unused);
  });
  if (capsule) return nb::steal(capsule);
  managed->deleter(managed);
  throw nb::python_error();
}

}  // namespace

Tensor adopt(DLManagedTensorVersioned* managed) { return adopt_managed(managed); }

Tensor consume_capsule(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), kName<DLManagedTensorVersioned>)) {
    return consume<DLManagedTensorVersioned>(capsule.ptr());
  }
  if (PyCapsule_IsValid(capsule.ptr(), kName<DLManagedTensor>)) {
    return consume<DLManagedTensor>(capsule.ptr());
  }
  fail<TypeError>(nb::repr(capsule).c_str(),
                  " is not an unused DLPack capsule. Pass the tensor itself.");
}

bool is_flagged_as_copy(nb::handle capsule) {
  const char* const name = kName<DLManagedTensorVersioned>;
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return false;
  const auto* const managed =
      static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(capsule.ptr(), name));
  return managed->version.major == DLPACK_MAJOR_VERSION &&
         (managed->flags & DLPACK_FLAG_BITMASK_IS_COPIED) != 0;
}

DLManagedTensorVersioned* export_versioned(const Tensor& tensor, bool copied) {
  return export_managed<DLManagedTensorVersioned>(tensor, copied);
}

nb::object make_capsule(const Tensor& tensor, bool versioned, bool copied) {
  if (versioned) return wrap(export_versioned(tensor, copied));
  return wrap(export_managed<DLManagedTensor>(tensor, copied));
}

}  // namespace kvx::python
