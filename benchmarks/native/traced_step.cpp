// Decode steps, each between two marks, for arm_cycles.py to trace. They are kvx's or, with
// WITH_GGML, ggml's. Each has three arguments: a format, its tokens, and the relative error that is
// allowed.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef WITH_GGML
#include "ggml_peer.cpp"
#else
#include <kvx/cache.h>
#include <kvx/threads.h>
#endif

extern "C" [[gnu::noipa]] void trace_mark() {}

namespace {

constexpr int kHeads = 4;  // of the queries, which share one KV head
constexpr int kDim = 128;
constexpr int kMostTokens = 128;
using Floats = std::vector<float>;

Floats random_floats(int count) {
  Floats values(count);
  for (float& value : values) value = std::rand() * (3.0f / RAND_MAX) - 1.5f;
  return values;
}

#ifdef WITH_GGML
Floats traced_step(const char* format, Floats& q, Floats& k, Floats& v, int tokens) {
  Peer* const peer =
      peer_make(format, q.data(), k.data(), v.data(), kHeads, 1, 1, tokens, kDim, false, 1);
  peer_run(peer);
  trace_mark();
  const float* const out = peer_run(peer);
  trace_mark();
  return Floats(out, out + q.size());
}
#else
// Releases before this option are always exact.
template <class Options>
void ask_for_speed(Options& options) {
  if constexpr (requires { options.precision; })
    options.precision = decltype(options.precision)::value_type::kFast;
}

Floats traced_step(const char* format, Floats& q, Floats& k, Floats& v, int tokens) {
  kvx::set_num_threads(1);
  const kvx::Encoding encoding{kDim, kvx::parse_format(format)};
  kvx::CacheOptions options{
      .layers = {{1, encoding, encoding}}, .block_size = 32, .exact_tokens = kvx::ExactTokens{}};
  ask_for_speed(options);
  kvx::Sequence sequence = kvx::Cache(options).sequence();
  sequence.append(0, {k.data(), kvx::kFloat32, {tokens, 1, kDim}},
                  {v.data(), kvx::kFloat32, {tokens, 1, kDim}});
  Floats out(q.size());
  const kvx::Tensor queries(q.data(), kvx::kFloat32, {1, kHeads, kDim});
  const kvx::Tensor result(out.data(), kvx::kFloat32, {1, kHeads, kDim});
  sequence.attend(0, queries, {.out = &result});
  trace_mark();
  sequence.attend(0, queries, {.out = &result});
  trace_mark();
  return out;
}
#endif

// That of the first head, against float64.
double relative_error(const Floats& out, const Floats& q, const Floats& k, const Floats& v,
                      int tokens) {
  std::vector<double> sums(kDim);
  double total = 0;
  for (int row = 0; row < tokens * kDim; row += kDim) {
    double score = 0;
    for (int i = 0; i < kDim; ++i) score += double{q[i]} * k[row + i];
    const double weight = std::exp(score / std::sqrt(kDim));
    total += weight;
    for (int i = 0; i < kDim; ++i) sums[i] += weight * v[row + i];
  }
  double errors = 0;
  double squares = 0;
  for (int i = 0; i < kDim; ++i) {
    errors += std::pow(out[i] - sums[i] / total, 2);
    squares += std::pow(sums[i] / total, 2);
  }
  return std::sqrt(errors / squares);
}

}  // namespace

int main(int count, char** arguments) {
  Floats q = random_floats(kHeads * kDim);
  Floats k = random_floats(kMostTokens * kDim);
  Floats v = random_floats(kMostTokens * kDim);
  for (int i = 1; i + 2 < count; i += 3) {
    const int tokens = std::min(std::atoi(arguments[i + 1]), kMostTokens);
    const double error =
        relative_error(traced_step(arguments[i], q, k, v, tokens), q, k, v, tokens);
    if (error < std::atof(arguments[i + 2])) continue;
    std::fprintf(stderr, "%s is off by %g of its result.\n", arguments[i], error);
    return 1;
  }
}
