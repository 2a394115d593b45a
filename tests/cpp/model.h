// The float64 model for CPUs that cannot run the Python tests. It shares no code with the codecs.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kvx/cache.h"

namespace test {

// Owns floats of shape [tokens, heads, dim].
struct Floats {
  Floats(int tokens_, int heads_, int dim_, unsigned seed)
      : tokens(tokens_), heads(heads_), dim(dim_), values(size_t(tokens) * heads * dim) {
    std::mt19937 random(seed);
    for (float& value : values) value = (random() % 40001 - 20000.0f) / 10000;
  }
  kvx::Tensor tensor() { return {values.data(), kvx::kFloat32, {tokens, heads, dim}}; }
  float* row(int token, int head) { return &values[(size_t(token) * heads + head) * dim]; }

  int tokens, heads, dim;
  std::vector<float> values;
};

inline double small_float(unsigned bits, int exponent_bits, int fraction_bits) {
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double size = std::ldexp(exponent ? fraction + (1 << fraction_bits) : fraction,
                                 std::max(exponent, 1) - bias - fraction_bits);
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

inline double stored_value(kvx::Format format, const uint8_t* row, int i, int dim) {
  const auto word = [](const uint8_t* at) { return unsigned{at[0]} | unsigned{at[1]} << 8; };
  switch (format) {
    case kvx::Format::kFloat32:
      return small_float(word(row + 4 * i) | word(row + 4 * i + 2) << 16, 8, 23);
    case kvx::Format::kFloat16:
      return small_float(word(row + 2 * i), 5, 10);
    case kvx::Format::kBFloat16:
      return small_float(word(row + 2 * i), 8, 7);
    case kvx::Format::kInt8:
      return static_cast<int8_t>(row[i]);
    case kvx::Format::kFp8:
      return small_float(row[i], 4, 3);
    case kvx::Format::kQ8_0:
      row += i / 32 * 34;
      return small_float(word(row), 5, 10) * static_cast<int8_t>(row[2 + i % 32]);
    case kvx::Format::kQ4_0:
      row += i / 32 * 18;
      return small_float(word(row), 5, 10) * ((row[2 + i % 16] >> (i % 32 / 16 * 4) & 15) - 8);
    case kvx::Format::kInt4:
      if (dim % 32 == 0) row += i / 32 * 20, i %= 32;
      return small_float(word(row), 5, 10) * (row[4 + i / 2] >> (i % 2 * 4) & 15) +
             small_float(word(row + 2), 5, 10);
    case kvx::Format::kKv4:  // Its rows have no bytes of their own.
      break;
  }
  return NAN;
}

using Row = std::vector<double>;

// The rows of the first `tokens` slots, by token and then head.
inline std::vector<Row> stored_rows(const kvx::Planes& planes, int tokens, int dim) {
  const int heads = planes.codes.shape[1], size = planes.rotated ? dim & -dim : 1;
  const int64_t row_bytes = planes.codes.shape[2] * planes.codes.dtype.bytes();
  std::vector<Row> rows(tokens * heads, Row(dim));
  for (int r = 0; r < tokens * heads; ++r) {
    double scale = planes.static_scales.empty() ? 1 : planes.static_scales[r % heads];
    if (planes.scales) scale = reinterpret_cast<const float*>(planes.scales->bytes())[r];
    const auto* codes = reinterpret_cast<const uint8_t*>(planes.codes.bytes()) + r * row_bytes;
    for (int j = 0; j < dim; ++j) {
      const double value = stored_value(planes.format, codes, j, dim) * scale / std::sqrt(size);
      for (int i = j / size * size; i < (j / size + 1) * size; ++i) {
        rows[r][i] += std::popcount(unsigned(i & j & (size - 1))) % 2 ? -value : value;
      }
    }
  }
  return rows;
}

inline std::vector<Row> rows_of(const kvx::Tensor& floats) {
  const auto* const first = reinterpret_cast<const float*>(floats.bytes());
  const int64_t dim = floats.shape[2];
  std::vector<Row> rows;
  for (int64_t at = 0; at < floats.size(); at += dim)
    rows.emplace_back(first + at, first + at + dim);
  return rows;
}

// The weighted mean of the values, followed by the log-sum-exp. A score may be -inf.
inline Row softmax_mean(const Row& scores, const std::vector<const Row*>& values, double sink) {
  const double top = std::max(sink, *std::max_element(scores.begin(), scores.end()));
  Row result(values[0]->size());
  double total = std::exp(sink - top);
  for (size_t t = 0; t < scores.size(); ++t) {
    const double weight = std::exp(scores[t] - top);
    total += weight;
    for (size_t i = 0; i < result.size(); ++i) result[i] += weight * (*values[t])[i];
  }
  for (double& value : result) value /= total;
  result.push_back(top + std::log(total));
  return result;
}

}  // namespace test
