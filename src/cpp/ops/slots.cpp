// store and copy_slots.
#include <algorithm>

#include "base/host_tensor.h"
#include "cpu/row_copy.h"
#include "kvx/ops.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

RowTensor checked_pool(const OpChecks& checks, const char* name, const Tensor& rows,
                       const char* pool_name, const Tensor& pool) {
  checks.axes(name, rows, 3, "(rows, heads, dim)");
  checks.reachable(pool_name, pool);
  const int row_axes = pool.ndim - 2;
  if (row_axes < 1 || row_axes > 2 || pool.shape[row_axes] != rows.shape[1] ||
      pool.shape[row_axes + 1] != rows.shape[2]) {
    const std::string row = text(rows.shape[1], ", ", rows.shape[2], ")");
    fail("store: ", pool_name, " has shape ", shape_text(pool), " but ", name, " needs (slots, ",
         row, " or (blocks, block_size, ", row, ".");
  }
  if (pool.dtype != rows.dtype) {
    fail<TypeError>("store: ", name, " is ", rows.dtype.name(), " but ", pool_name, " is ",
                    pool.dtype.name(), ". store copies bytes: cast or quantize ", name, " first.");
  }
  checks.pool(pool_name, pool);
  return {&pool, row_axes};
}

}  // namespace

void store(const Tensor& k, const Tensor& v, const Tensor& k_pool, const Tensor& v_pool,
           const Tensor& slots) {
  const OpChecks checks("store", &k_pool);
  RowPair pairs[] = {{checked_pool(checks, "k", k, "k_pool", k_pool), {&k}},
                     {checked_pool(checks, "v", v, "v_pool", v_pool), {&v}}};
  if (k.shape[0] != v.shape[0]) {
    fail("store: k has ", k.shape[0], " rows but v has ", v.shape[0],
         ". They must be the same tokens.");
  }
  checks.indices("slots", slots, k.shape[0], "row of k");
  const int64_t size = std::min(pairs[0].to.rows(), pairs[1].to.rows());
  const auto launch = [&](const Tensor& own) {
    const Tensor rows[] = {k, v}, pools[] = {k_pool, v_pool};
    checks.gpu->store_rows(rows, pools, own, size);
  };
  if (any_on_gpu({&slots})) return launch(slots);
  std::vector<int64_t> targets = checks.list("slots", &slots);
  std::vector<RowMove> moves;
  moves.reserve(targets.size());
  for (int64_t row = 0; row < k.shape[0]; ++row) {
    if (targets[row] == -1) continue;
    moves.push_back({checks.index("slots", row, targets[row], size, "slots in the pools"), row});
  }
  keep_last_moves(moves);
  if (checks.gpu) {
    std::ranges::fill(targets, -1);
    for (const RowMove move : moves) targets[move.from] = move.to;
    return launch({targets.data(), kInt64, {k.shape[0]}});
  }
  std::optional<Tensor> copies[2];
  for (int i = 0; i < 2; ++i) {
    const Tensor& source = *pairs[i].from.tensor;
    if (may_overlap(source, k_pool) || may_overlap(source, v_pool)) {
      pairs[i].from.tensor = &copies[i].emplace(clone_host(source));
    }
  }
  copy_rows(pairs, moves);
}

void copy_slots(std::span<const Tensor> pools, const Tensor& dst, const Tensor& src) {
  const OpChecks checks("copy_slots", pools.empty() ? &dst : &pools[0]);
  std::vector<RowTensor> rows;
  int64_t size = INT64_MAX;
  for (const Tensor& pool : pools) {
    const std::string name = "pools[" + std::to_string(rows.size()) + "]";
    checks.axes(name.c_str(), pool, std::max(pool.ndim, 1), "(slots, ...)");
    checks.pool(name.c_str(), pool);
    size = std::min(size, rows.emplace_back(RowTensor{&pool}).rows());
  }
  checks.indices("dst", dst);
  checks.indices("src", src, dst.size(), "entry of dst");
  if (any_on_gpu({&dst, &src})) return checks.gpu->copy_rows(pools, dst, src, size);
  const std::vector<int64_t> to = checks.list("dst", &dst), from = checks.list("src", &src);
  std::vector<RowMove> moves(to.size());
  for (int64_t i = 0; i < std::ssize(to); ++i) {
    moves[i] = {checks.index("dst", i, to[i], size, "slots in the smallest pool"),
                checks.index("src", i, from[i], size, "slots in the smallest pool")};
  }
  if (!checks.gpu) return move_rows(rows, std::move(moves));
  keep_last_moves(moves);
  Tensor targets(moves.data(), kInt64, {std::ssize(moves)});
  targets.strides[0] = 2;
  Tensor sources = targets;
  sources.byte_offset = offsetof(RowMove, from);
  checks.gpu->copy_rows(pools, targets, sources, size);
}

}  // namespace kvx::ops
