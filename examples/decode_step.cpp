// A prompt and one decoded token through the C++ API.
#include <kvx/cache.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  constexpr int kLayers = 2, kQueryHeads = 8, kKvHeads = 2, kDim = 64;
  const kvx::Encoding int8{.dim = kDim, .format = kvx::Format::kInt8};
  kvx::CacheOptions options;
  options.layers.assign(kLayers, {.kv_heads = kKvHeads, .keys = int8, .values = int8});
  kvx::Cache cache(options);
  kvx::Sequence sequence = cache.sequence();

  std::vector<float> result;
  for (const int tokens : {100, 1}) {
    // A model would compute these.
    std::vector<float> queries(tokens * kQueryHeads * kDim, 0.1f);
    std::vector<float> keys(tokens * kKvHeads * kDim, 0.2f), values(keys.size(), 0.5f);
    result.resize(queries.size());
    const kvx::Tensor q(queries.data(), kvx::kFloat32, {tokens, kQueryHeads, kDim});
    const kvx::Tensor k(keys.data(), kvx::kFloat32, {tokens, kKvHeads, kDim});
    const kvx::Tensor v(values.data(), kvx::kFloat32, {tokens, kKvHeads, kDim});
    const kvx::Tensor out(result.data(), kvx::kFloat32, {tokens, kQueryHeads, kDim});
    for (int layer = 0; layer < kLayers; ++layer) {
      sequence.attend(layer, q, {.k = &k, .v = &v, .out = &out});
    }
  }
  std::printf("%lld tokens, first output %.2f\n", static_cast<long long>(sequence.length()),
              result[0]);
  return std::abs(result[0] - 0.5f) < 0.01f ? 0 : 1;
}
