#include "hosts/onnxruntime/rotary.h"

#include <algorithm>

#include "hosts/onnxruntime/half.h"
#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {
namespace {

// This is also the largest head that kvx's kernels take.
constexpr int64_t kMaxHeadSize = 2048;
constexpr int64_t kTokensPerRotaryTask = 8;

// Returns the numbers as float32. It converts them into `room` if they are not that already.
const float* read_floats(const std::byte* numbers, DType dtype, int64_t count, float* room) {
  if (dtype == kFloat32) return reinterpret_cast<const float*>(numbers);
  const auto* halves = reinterpret_cast<const uint16_t*>(numbers);
  for (int64_t i = 0; i < count; ++i) room[i] = half_to_float(halves[i]);
  return room;
}

void write_halves(std::byte* to, const float* numbers, int64_t count) {
  auto* halves = reinterpret_cast<uint16_t*>(to);
  for (int64_t i = 0; i < count; ++i) halves[i] = float_to_half(numbers[i]);
}

// A pair is two neighbors if interleaved. Otherwise, it has one channel from each half.
template <bool kInterleaved>
void turn_pairs(float* __restrict to, const float* from, const float* cos, const float* sin,
                int64_t pairs) {
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const int64_t x = kInterleaved ? 2 * pair : pair;
    const int64_t y = kInterleaved ? x + 1 : x + pairs;
    to[x] = from[x] * cos[pair] - from[y] * sin[pair];
    to[y] = from[y] * cos[pair] + from[x] * sin[pair];
  }
}

}  // namespace

Rotary::Rotary(const Tensor& cos, const Tensor& sin, bool interleaved, int64_t head_size)
    : cos_(cos), sin_(sin), interleaved_(interleaved) {
  check_shape("cos_cache", cos, {kAny, kAny}, "(positions, pairs)");
  check_shape("sin_cache", sin, {cos.shape[0], cos.shape[1]}, "(positions, pairs)");
  if (cos.shape[1] > head_size / 2) {
    fail("cos_cache has shape ", shape_text(cos), " but heads of size ", head_size,
         " have at most ", head_size / 2, " pairs.");
  }
  if (head_size > kMaxHeadSize) refuse("a head size of ", head_size);
}

void Rotary::check_position(int64_t position, const char* source) const {
  if (position >= 0 && position < cos_.shape[0]) return;
  fail(source, " gives the position ", position, " but cos_cache has only those from 0 to ",
       cos_.shape[0] - 1, ".");
}

void Rotary::apply(const Call& call, const Tensor& to, const Tensor& from,
                   std::span<const int64_t> positions) const {
  const int64_t tokens = from.shape[kTokens];
  const int64_t tasks = (tokens + kTokensPerRotaryTask - 1) / kTokensPerRotaryTask;
  call.for_each(tasks, to.size() * to.dtype.bytes(), [&](int64_t task) {
    const int64_t first = task * kTokensPerRotaryTask;
    const int64_t end = std::min(first + kTokensPerRotaryTask, tokens);
    for (int64_t token = first; token < end; ++token) {
      apply_to_token(to, from, token, positions[token]);
    }
  });
}

void Rotary::apply_to_token(const Tensor& to, const Tensor& from, int64_t token,
                            int64_t position) const {
  const int64_t dim = from.shape[kDim];
  const int64_t pairs = cos_.shape[1];
  const int64_t angles = position * pairs * cos_.dtype.bytes();
  float cos_room[kMaxHeadSize / 2];
  float sin_room[kMaxHeadSize / 2];
  const float* cos = read_floats(cos_.bytes() + angles, cos_.dtype, pairs, cos_room);
  const float* sin = read_floats(sin_.bytes() + angles, sin_.dtype, pairs, sin_room);
  const auto turn = interleaved_ ? turn_pairs<true> : turn_pairs<false>;

  for (int64_t head = 0; head < from.shape[kHeads]; ++head) {
    float source_room[kMaxHeadSize];
    float result_room[kMaxHeadSize];
    std::byte* target = row_at(to, token, head);
    const float* source = read_floats(row_at(from, token, head), from.dtype, dim, source_room);
    float* result = to.dtype == kFloat32 ? reinterpret_cast<float*>(target) : result_room;
    turn(result, source, cos, sin, pairs);
    std::copy(source + 2 * pairs, source + dim, result + 2 * pairs);
    if (to.dtype == kFloat16) write_halves(target, result, dim);
  }
}

}  // namespace kvx::ort
