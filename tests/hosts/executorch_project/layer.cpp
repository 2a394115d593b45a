#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cmath>
#include <cstdio>
#include <vector>

using namespace executorch::extension;

namespace {

// Returns [1, tokens, 1, dim], which holds sin(first), sin(first + 1) and so on.
TensorPtr sines(int tokens, int dim, int first) {
  std::vector<float> numbers(tokens * dim);
  for (float& number : numbers) number = std::sin(first++);
  return make_tensor_ptr({1, tokens, 1, dim}, std::move(numbers));
}

}  // namespace

// Prints the output of two queries at position 3 of a cache of 8 tokens, or returns 1.
int run_layer(const char* path, int dim) {
  const TensorPtr query = sines(2, dim, 0);
  const TensorPtr keys = sines(8, dim, 1);
  const TensorPtr values = sines(8, dim, 2);
  const TensorPtr position = make_tensor_ptr({1}, std::vector<int64_t>{3});
  Module module(path);
  const auto outputs = module.forward({query, keys, values, position});
  if (!outputs.ok()) return 1;
  const auto& out = outputs->at(0).toTensor();
  for (int i = 0; i < out.numel(); ++i) std::printf("%.9g\n", out.const_data_ptr<float>()[i]);
  return 0;
}
