#include "cuda/transfer.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace kvx::cuda {

void launch_transfer(Work& work, const TransferJob& job, Direction direction, const Tables& tables,
                     int64_t tokens, const CopyTarget* copies) {
  const bool stores = direction == Direction::kStore;
  const auto argument = [&](const TensorRows& rows) {
    return stores ? work.input(rows) : work.output(rows);
  };
  TransferArguments arguments{.tables = {tables},
                              .stored = {stored_argument(job.keys), stored_argument(job.values)},
                              .rows = {argument(job.k), argument(job.v)},
                              .scales = {argument(job.k_scales), argument(job.v_scales)},
                              .heads = job.keys.heads,
                              .raw = job.raw};
  if (copies) {
    arguments.tables[kCopies] = copies->tables;
    arguments.stored[2 * kCopies] = stored_argument(copies->keys);
    arguments.stored[2 * kCopies + 1] = stored_argument(copies->values);
  }
  const CUfunction kernel = stores ? work.gpu.kernels.store_tokens : work.gpu.kernels.gather_tokens;
  const auto floats_of = [](const StoredRows& rows) {
    return padded(rows.dim) * (rows.is_centred() ? 2 : 1);
  };
  const int widest_row = std::max(floats_of(job.keys), floats_of(job.values));
  // The keys are one list of rows, and the values another.
  work.launch_rows(kernel, arguments, tokens * job.keys.heads, widest_row,
                   /*lists=*/copies ? 4 : 2);
}

void launch_moves(Work& work, std::span<const MovedPlane> planes, std::span<const SlotMove> moves) {
  static_assert(sizeof(SlotMove) == sizeof(MoveArgument));
  // Each thread moves one column of the rows: 16 bytes if their size allows it, and else 1.
  int64_t columns = 0;
  for (const MovedPlane& plane : planes) {
    const int64_t column_bytes = plane.row_bytes % 16 == 0 ? 16 : 1;
    columns = std::max(columns, plane.row_bytes / column_bytes);
  }
  const MoveArguments arguments{.planes = work.upload(planes),
                                .moves = reinterpret_cast<const MoveArgument*>(work.upload(moves)),
                                .count = std::ssize(moves)};
  work.launch(work.gpu.kernels.move_slots, arguments,
              {ceil_div(columns, kThreads), std::ssize(planes), 1});
}

void launch_centred_moves(Work& work, const LayerPlanes& planes, std::span<const SlotMove> moves,
                          Frame frame) {
  const CentredMoveArguments arguments{
      .stored = {stored_argument(planes.keys), stored_argument(planes.values)},
      .moves = reinterpret_cast<const MoveArgument*>(work.upload(moves)),
      .frame = frame.empty() ? nullptr : work.upload(frame),
      .count = std::ssize(moves)};
  const int widest_row = padded(std::max(planes.keys.dim, planes.values.dim));
  work.launch(work.gpu.kernels.move_centred, arguments, {planes.keys.heads, 2, 1},
              2 * widest_row * sizeof(float), kWarp);
}

}  // namespace kvx::cuda
