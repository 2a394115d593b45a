#include "cuda/transfer.h"

#include <algorithm>

#include "backend/limits.h"

namespace kvx::cuda {

void launch_transfer(Work& work, const TransferJob& job, bool stores, const Tables& tables,
                     int64_t tokens) {
  const auto rows = [&](const TensorRows& own) {
    return stores ? work.input(own) : work.output(own);
  };
  const TransferArguments arguments{tables,
                                    {pool_argument(job.keys), pool_argument(job.values)},
                                    {rows(job.k), rows(job.v)},
                                    {rows(job.k_scales), rows(job.v_scales)},
                                    job.keys.heads,
                                    job.raw};
  work.launch_rows(stores ? work.gpu.kernels.store_tokens : work.gpu.kernels.gather_tokens,
                   arguments, tokens * job.keys.heads, std::max(job.keys.dim, job.values.dim), 2);
}

void launch_moves(Work& work, std::span<const MovedPlane> planes, std::span<const SlotMove> moves) {
  static_assert(sizeof(SlotMove) == sizeof(MoveArgument));
  int64_t columns = 0;
  for (const MovedPlane& plane : planes) {
    columns = std::max<int64_t>(columns, plane.row_bytes / (plane.row_bytes % 16 == 0 ? 16 : 1));
  }
  const MoveArguments arguments{work.upload(planes),
                                reinterpret_cast<const MoveArgument*>(work.upload(moves)),
                                std::ssize(moves)};
  work.launch(work.gpu.kernels.move_slots, arguments,
              {ceil_div(columns, kThreads), std::ssize(planes), 1});
}

}  // namespace kvx::cuda
