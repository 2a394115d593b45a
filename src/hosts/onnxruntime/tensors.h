// Views of tensors, and checks of their shapes.
//
// Queries, keys, values and outputs are all viewed as *rows*: [batch, tokens, heads, dim], with any
// strides but the last. Such a view is also a pool that has one block for each sequence.
#pragma once

#include <initializer_list>
#include <string>

#include "hosts/onnxruntime/abi.h"
#include "kvx/tensor.h"

namespace kvx::ort {

enum RowAxis { kBatch, kTokens, kHeads, kDim };

// In an expected shape, this stands for any size.
inline constexpr int64_t kAny = -1;

DType element_type(const abi::Api* api, const abi::TensorInfo* info);

// Makes a row-major tensor that owns its memory, which is not initialized.
Tensor allocate(DType dtype, std::initializer_list<int64_t> shape);

// Keeps `count` entries of an axis, from `first` on.
Tensor narrow(Tensor tensor, int axis, int64_t first, int64_t count);

// Keeps `count` tokens of one sequence, from `first` on.
Tensor tokens_of(const Tensor& rows, int64_t sequence, int64_t first, int64_t count);

// Views [batch, tokens, heads * dim] as rows.
Tensor split_heads(const char* name, const Tensor& tensor, int64_t heads);

// Views [batch, heads, tokens, dim] as rows.
Tensor from_head_major(Tensor tensor);

// Returns the first element of a row of the first sequence.
std::byte* row_at(const Tensor& rows, int64_t token, int64_t head);

// Whether two tensors share any memory. Neither may have gaps.
bool overlap(const Tensor& a, const Tensor& b);

std::string shape_text(const Tensor& tensor);

// `meaning` names the axes.
void check_shape(const char* name, const Tensor& tensor, std::initializer_list<int64_t> shape,
                 const char* meaning);

}  // namespace kvx::ort
