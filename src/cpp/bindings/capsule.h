// DLPack's managed tensors and their capsules, legacy and versioned.
#pragma once

#include <nanobind/nanobind.h>

#include "kvx/tensor.h"

namespace kvx::python {

// These take over the producer's tensor, also if they throw.
Tensor adopt(DLManagedTensorVersioned* managed);
Tensor consume_capsule(nanobind::handle capsule);

// Whether an unused capsule says that its producer has made a copy for it.
bool is_flagged_as_copy(nanobind::handle capsule);

// These share the tensor's owner. Their deleters touch no Python object.
DLManagedTensorVersioned* export_versioned(const Tensor& tensor, bool copied);
nanobind::object make_capsule(const Tensor& tensor, bool versioned, bool copied);

}  // namespace kvx::python
