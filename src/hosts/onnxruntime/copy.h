// Copies and clears the rows of one sequence, on the runtime's threads.
#pragma once

#include "hosts/onnxruntime/call.h"

namespace kvx::ort {

// `to` has the shape and type of `from`. They must not overlap, unless they are the same rows.
void copy_rows(const Call& call, const Tensor& to, const Tensor& from);

// Moves rows to other tokens of the same head-major buffer. They may overlap.
void shift_rows(const Call& call, const Tensor& to, const Tensor& from);

void clear_rows(const Call& call, const Tensor& rows);

// Throws if a past and its present share memory, but not row for row. Both are row views.
void check_sharing(const char* name, const Tensor& past, const Tensor& present);

}  // namespace kvx::ort
