// Launching the kernels that store, gather and move tokens.
#pragma once

#include "cuda/layer.h"
#include "cuda/tables.h"

namespace kvx::cuda {

// Where a store also puts exact copies of its tokens.
struct CopyTarget {
  const StoredRows& keys;
  const StoredRows& values;
  Tables tables;
};

// The kernel reads `tables`, which hold `tokens` tokens in all, and not the job's segments.
void launch_transfer(Work& work, const TransferJob& job, Direction direction, const Tables& tables,
                     int64_t tokens, const CopyTarget* copies = nullptr);

// Makes the moves in all the planes with one launch.
void launch_moves(Work& work, std::span<const MovedPlane> planes, std::span<const SlotMove> moves);
void launch_centred_moves(Work& work, const LayerPlanes& planes, std::span<const SlotMove> moves,
                          Frame frame);

}  // namespace kvx::cuda
