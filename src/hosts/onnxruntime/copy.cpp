#include "hosts/onnxruntime/copy.h"

#include <algorithm>
#include <cstring>

#include "hosts/onnxruntime/tensors.h"

namespace kvx::ort {
namespace {

constexpr int64_t kBytesPerCopyTask = 128 << 10;

int64_t row_bytes(const Tensor& rows) { return rows.shape[kDim] * rows.dtype.bytes(); }

bool has_adjacent_tokens(const Tensor& rows) { return rows.strides[kTokens] == rows.shape[kDim]; }

// Calls write(token, head, bytes) for stretches of memory that together cover the rows.
// A stretch has more than one row only if the tokens are `adjacent`.
template <class Write>
void for_each_stretch(const Call& call, const Tensor& rows, bool adjacent, const Write& write) {
  if (rows.size() == 0) return;
  const int64_t tokens = rows.shape[kTokens];
  const int64_t bytes = row_bytes(rows);
  const int64_t task_tokens = std::max<int64_t>(kBytesPerCopyTask / bytes, 1);
  const int64_t head_tasks = (tokens + task_tokens - 1) / task_tokens;
  const int64_t heads = rows.shape[kHeads];
  call.for_each(heads * head_tasks, heads * tokens * bytes, [&](int64_t task) {
    const int64_t head = task / head_tasks;
    const int64_t first = task % head_tasks * task_tokens;
    const int64_t end = std::min(first + task_tokens, tokens);
    const int64_t step = adjacent ? end - first : 1;
    for (int64_t token = first; token < end; token += step) write(token, head, step * bytes);
  });
}

}  // namespace

void copy_rows(const Call& call, const Tensor& to, const Tensor& from) {
  if (to.bytes() == from.bytes()) return;
  const bool adjacent = has_adjacent_tokens(to) && has_adjacent_tokens(from);
  for_each_stretch(call, to, adjacent, [&](int64_t token, int64_t head, int64_t bytes) {
    std::memcpy(row_at(to, token, head), row_at(from, token, head), bytes);
  });
}

void shift_rows(const Call& call, const Tensor& to, const Tensor& from) {
  if (to.bytes() == from.bytes()) return;
  const int64_t heads = to.shape[kHeads];
  const int64_t head_bytes = to.shape[kTokens] * row_bytes(to);
  call.for_each(heads, heads * head_bytes, [&](int64_t head) {
    std::memmove(row_at(to, 0, head), row_at(from, 0, head), head_bytes);
  });
}

void clear_rows(const Call& call, const Tensor& rows) {
  const auto clear = [&](int64_t token, int64_t head, int64_t bytes) {
    std::memset(row_at(rows, token, head), 0, bytes);
  };
  for_each_stretch(call, rows, has_adjacent_tokens(rows), clear);
}

void check_sharing(const char* name, const Tensor& past, const Tensor& present) {
  if (!overlap(past, present)) return;
  if (past.bytes() == present.bytes() && past.shape[kTokens] == present.shape[kTokens]) return;
  fail(name, " has room for ", past.shape[kTokens], " tokens and overlaps its present, which has ",
       present.shape[kTokens], ". Bind one buffer with one shape to both, or two buffers.");
}

}  // namespace kvx::ort
