// The sequences and batches that programs compiled by XLA know by number.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <variant>

#include "kvx/cache.h"

namespace kvx::python {

using XlaTarget = std::variant<Sequence, Batch>;

// Any thread may call this, and needs no GIL.
std::optional<XlaTarget> find_xla_target(uint64_t number);

// JAX returns before its work has run. While there is any target, this waits for the work that the
// calling thread has started, so that a call from Python comes after it. It needs the GIL.
void wait_for_xla();

void bind_xla_targets(nanobind::module_& module);

}  // namespace kvx::python
