// Copying chosen rows between host tensors of any type and strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/row_moves.h"
#include "kvx/tensor.h"

namespace kvx::cpu {

// A tensor whose rows are numbered along its first axis, or its first two.
struct RowTensor {
  const Tensor* tensor;
  int row_axes = 1;

  int64_t rows() const { return tensor->shape[0] * (row_axes == 2 ? tensor->shape[1] : 1); }
  std::byte* row(int64_t number) const {
    const int64_t inner = row_axes == 2 ? number % tensor->shape[1] : 0;
    const int64_t outer = row_axes == 2 ? number / tensor->shape[1] : number;
    return tensor->bytes() +
           (outer * tensor->strides[0] + inner * tensor->strides[1]) * tensor->dtype.bytes();
  }
};

// The target and the source of a copy. Their rows have the same shape and type.
struct RowPair {
  RowTensor to;
  RowTensor from;
};

// Makes all the moves in each pair, on the threads. No row may be written twice, or be both read
// and written.
void copy_rows(std::span<const RowPair> pairs, std::span<const RowMove> moves) noexcept;

// Makes the moves within each pool as if all reads came before any write.
void move_rows(std::span<const RowTensor> pools, std::vector<RowMove> moves);

}  // namespace kvx::cpu
