#include "metal/ops.h"

#include <algorithm>
#include <numeric>

#include "backend/tensor_rows.h"
#include "base/arithmetic.h"
#include "base/host_tensor.h"
#include "base/message.h"
#include "base/scope_exit.h"
#include "formats/table.h"
#include "metal/attention.h"
#include "metal/memory.h"
#include "metal/query_rows.h"
#include "metal/transfer.h"

namespace kvx::metal {
namespace {

Stream& thread_stream() {
  thread_local Stream stream("");
  return stream;
}

// Records the launches of one call with body(stream), and delivers them. No call has to follow
// one in another queue, as they share no planes.
template <class Body>
void run(const Body& body) {
  Stream& stream = thread_stream();
  const ScopeExit forget([&] { stream.reset(); });
  body(stream);
  stream.deliver();
}

[[noreturn]] void refuse_indices(const char* operation) {
  fail(operation, ": on Metal, the host reads the indices. Pass them as tensors on the host.");
}

// A tensor whose rows are numbered along its first `row_axes` axes, of which there are up to two.
struct Rows {
  Tensor tensor;
  int row_axes;
};

// An axis within the rows of a copy, with strides in bytes.
struct CopyAxis {
  int64_t size;
  int64_t to_stride;
  int64_t from_stride;
};

// Lists the axes from the innermost on, with the bytes of an element first. Those that continue
// each other are joined.
std::vector<CopyAxis> joined_axes(const Rows& to, const Rows& from) {
  const int64_t element = to.tensor.dtype.bytes();
  std::vector<CopyAxis> axes{{element, 1, 1}};
  for (int place = 1; place <= to.tensor.ndim - to.row_axes; ++place) {
    const Axis target = axis_from_end(to.tensor, place);
    const Axis source = axis_from_end(from.tensor, place);
    if (target.size == 1) continue;
    CopyAxis& inner = axes.back();
    if (target.stride == inner.size * inner.to_stride &&
        source.stride == inner.size * inner.from_stride) {
      inner.size *= target.size;
    } else {
      axes.push_back({target.size, target.stride, source.stride});
    }
  }
  return axes;
}

WordRows word_rows(const Rows& rows) {
  const Tensor& tensor = rows.tensor;
  const int64_t element = tensor.dtype.bytes();
  WordRows words{.start = tensor.byte_offset, .block_size = 1};
  if (rows.row_axes > 0) words.block_stride = tensor.strides[0] * element;
  if (rows.row_axes > 1) {
    words.block_size = tensor.shape[1];
    words.row_stride = tensor.strides[1] * element;
  }
  return words;
}

// Returns a launch that copies the rows as the greatest words that all their addresses allow.
Launch copy_launch(Staging& staging, const Rows& to, const Rows& from,
                   std::span<const RowMove> moves) {
  static_assert(sizeof(RowMove) == sizeof(RowMoveArgument));
  check_within_buffer(to.tensor);
  check_within_buffer(from.tensor);
  CopyArguments arguments{.to = word_rows(to), .from = word_rows(from), .row_words = 1};
  std::vector<CopyAxis> axes = joined_axes(to, from);
  int64_t word = std::gcd<int64_t>(axes[0].size, 4);
  for (const WordRows& rows : {arguments.to, arguments.from}) {
    word = std::gcd(std::gcd(word, rows.start), std::gcd(rows.block_stride, rows.row_stride));
  }
  for (const CopyAxis& axis : std::span(axes).subspan(1)) {
    word = std::gcd(word, std::gcd(axis.to_stride, axis.from_stride));
  }
  axes[0] = {axes[0].size / word, word, word};
  for (const CopyAxis& axis : axes) {
    arguments.sizes[arguments.axes] = axis.size;
    arguments.to.strides[arguments.axes] = axis.to_stride;
    arguments.from.strides[arguments.axes] = axis.from_stride;
    arguments.row_words *= axis.size;
    ++arguments.axes;
  }
  arguments.word_bytes = static_cast<int32_t>(word);
  return {.pipeline = copy_rows_kernel(),
          .arguments = bytes_of(arguments),
          .buffers = {staging.upload(moves),
                      Binding{retain(to.tensor.data)}.written(),
                      {retain(from.tensor.data)}},
          .threadgroups = {std::ssize(moves), ceil_div(arguments.row_words, kCopyThreads), 1},
          .threads = kSimdWidth};
}

// Some rows on their way from one tensor to another.
struct Transit {
  Rows to;
  Rows from;
};

// Makes the moves in each pair as if all reads came before any write.
void copy_through_scratch(std::span<const Transit> pairs, std::span<const RowMove> moves) {
  std::vector<RowMove> reads;
  std::vector<RowMove> writes;
  for (int64_t i = 0; i < std::ssize(moves); ++i) {
    reads.push_back({i, moves[i].from});
    writes.push_back({moves[i].to, i});
  }
  run([&](Stream& stream) {
    std::vector<Launch> second_half;
    for (const auto& [to, from] : pairs) {
      if (moves.empty() || to.tensor.size() == 0) continue;
      Tensor shape = from.tensor;
      std::shift_left(shape.shape.begin(), shape.shape.end(), from.row_axes - 1);
      shape.ndim -= from.row_axes - 1;
      shape.shape[0] = std::ssize(moves);
      const Rows scratch{allocate(shape), 1};
      stream.record(copy_launch(stream.staging(), scratch, from, reads));
      second_half.push_back(copy_launch(stream.staging(), to, scratch, writes));
    }
    for (Launch& launch : second_half) stream.record(std::move(launch));
  });
}

void move_within(std::span<const Tensor> pools, int row_axes, std::vector<RowMove> moves) {
  keep_last_moves(moves);
  std::erase_if(moves, [](RowMove move) { return move.to == move.from; });
  std::vector<Transit> pairs;
  for (const Tensor& pool : pools) pairs.push_back({{pool, row_axes}, {pool, row_axes}});
  copy_through_scratch(pairs, moves);
}

Tensor on_gpu(const Tensor& tensor) {
  if (!is_host(tensor.device)) return tensor;
  const Tensor copy = allocate(tensor);
  copy_host(readable_on_host(copy), tensor);
  return copy;
}

void transfer(const TransferJob& job, Direction direction) {
  run([&](Stream& stream) {
    Staging& staging = stream.staging();
    TransferJob of_keys = job;
    of_keys.v = {};
    const TransferOperands operands = direction == Direction::kStore
                                          ? stage_inputs(staging, of_keys, 0)
                                          : stage_outputs(staging, of_keys);
    Places places;
    places.add(of_keys);
    for (Launch& launch :
         transfer_launches(staging, of_keys, direction, operands, places.upload(staging))) {
      stream.record(std::move(launch));
    }
  });
}

}  // namespace

void copy_on_gpu(const Tensor& to, const Tensor& from) {
  if (to.size() == 0) return;
  run([&](Stream& stream) {
    // The first axis numbers the rows, so that the other 15 and an element's bytes fit.
    const int row_axes = to.ndim == Tensor::kMaxAxes ? 1 : 0;
    std::vector<RowMove> moves(row_axes ? to.shape[0] : 1);
    for (int64_t row = 0; row < std::ssize(moves); ++row) moves[row] = {row, row};
    stream.record(copy_launch(stream.staging(), {to, row_axes}, {from, row_axes}, moves));
  });
}

void MetalOperations::store_rows(StoreRowsJob job) {
  if (!job.moves) refuse_indices("store");
  std::vector<Transit> pairs;
  bool overlaps = false;
  for (const int side : {0, 1}) {
    const Tensor& pool = job.pools[side];
    pairs.push_back({{pool, pool.ndim - 2}, {on_gpu(job.rows[side]), 1}});
    overlaps |=
        may_overlap(job.rows[side], job.pools[0]) || may_overlap(job.rows[side], job.pools[1]);
  }
  if (overlaps) return copy_through_scratch(pairs, *job.moves);
  run([&](Stream& stream) {
    for (const auto& [to, from] : pairs) {
      if (job.moves->empty() || from.tensor.size() == 0) continue;
      stream.record(copy_launch(stream.staging(), to, from, *job.moves));
    }
  });
}

void MetalOperations::encode(const TransferJob& job) { transfer(job, Direction::kStore); }

void MetalOperations::copy_rows(CopyRowsJob job) {
  if (!job.moves) refuse_indices("copy_slots");
  move_within(job.pools, 1, std::move(*job.moves));
}

void MetalOperations::accept_drafts(DraftJob job) {
  if (!job.moves) refuse_indices("accept_drafts");
  move_within(job.pools, 2, std::move(*job.moves));
}

void MetalOperations::attend(const AttendJob& job, const DeviceTables* tables) {
  if (tables) refuse_indices("paged_attention");
  run([&](Stream& stream) {
    AttentionRunner attention;
    attention.prepare({job});
    attention.run({job}, stream);
  });
}

void MetalOperations::merge(const MergeJob& job) {
  if (as_tensor(job.out).size() == 0) return;
  run([&](Stream& stream) { record_merge(stream, job); });
}

// The rotation is its own inverse. So this reads the rows as if they had been stored rotated, as
// the slots of one block, and writes each to where it was.
void MetalOperations::rotate(const Tensor& row_major) {
  const int64_t dim = row_major.shape[row_major.ndim - 1];
  const int64_t count = row_major.size() / dim;
  if (count == 0) return;
  if (count > INT32_MAX)
    fail("rotate: x has ", count, " rows, but Metal's limit is ", INT32_MAX, ".");
  const int64_t row_bytes = dim * row_major.dtype.bytes();
  const int32_t block = 0;
  const Segment segment{.blocks = &block, .end = count, .count = count, .batch = 0, .first = 0};
  const StoredRows stored{.format = *plain_format(row_major.dtype),
                          .rotated = true,
                          .heads = 1,
                          .dim = static_cast<int>(dim),
                          .block_size = count,
                          .slot_stride = row_bytes,
                          .code_buffer = row_major.data,
                          .code_offset = row_major.byte_offset};
  const TensorRows rows =
      as_rows(row_major, {}, {count, row_bytes}, {}, {dim, row_major.dtype.bytes()});
  transfer({.keys = stored, .k = rows, .segments = {&segment, 1}}, Direction::kGather);
}

}  // namespace kvx::metal
