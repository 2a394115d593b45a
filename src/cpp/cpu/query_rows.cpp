#include "cpu/query_rows.h"

#include "base/numbers.h"
#include "base/threads.h"

namespace kvx::cpu {
namespace {

// Calls body(batch, token, head) for the rows of a tensor, each of which has so many floats to
// read.
template <class Body>
void for_each_row(const TensorRows& tensor, int64_t row_floats, const Body& body) {
  const int64_t tokens = tensor.sizes[1];
  const int64_t heads = tensor.sizes[2];
  const int64_t rows = tensor.sizes[0] * tokens * heads;
  const int threads = threads_for(rows * row_floats * int64_t{sizeof(float)} / kBytesPerThread);
  parallel_for(threads, threads, [&](int64_t task, int) {
    for (int64_t row = rows * task / threads; row < rows * (task + 1) / threads; ++row) {
      body(row / heads / tokens, row / heads % tokens, row % heads);
    }
  });
}

// The channels of pair p are p * Step, and `distance` after that.
template <int Step>
void turn_pairs(float* row, const float* turns, int pairs, int distance) {
  for (int pair = 0; pair < pairs; ++pair) {
    const float cosine = turns[2 * pair];
    const float sine = turns[2 * pair + 1];
    const float first = row[pair * Step];
    const float second = row[pair * Step + distance];
    row[pair * Step] = first * cosine - second * sine;
    row[pair * Step + distance] = second * cosine + first * sine;
  }
}

}  // namespace

void run_merge(const Kernels& kernels, const MergeJob& job) {
  for_each_row(
      job.out, job.dim * std::ssize(job.outs),
      [&](int64_t batch, int64_t token, int64_t head) { kernels.merge(job, batch, token, head); });
}

void run_turn(const TurnJob& job) {
  const int64_t dim = job.q.sizes[3];
  const int pairs = job.pairs.count;
  for_each_row(job.out, dim, [&](int64_t batch, int64_t token, int64_t head) {
    const std::byte* const query = job.q.at(batch, token, head);
    auto* const row = reinterpret_cast<float*>(job.out.at(batch, token, head));
    with_number_reader(job.q.dtype, [&](auto read) {
      for (int64_t i = 0; i < dim; ++i) row[i] = read(query + i * job.q.dim_stride);
    });
    const float* const turns = &job.turns[(batch * job.q.sizes[1] + token) * pairs * 2];
    if (job.pairs.interleaved) {
      turn_pairs<2>(row, turns, pairs, 1);
    } else {
      turn_pairs<1>(row, turns, pairs, pairs);
    }
  });
}

}  // namespace kvx::cpu
