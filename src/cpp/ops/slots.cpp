// ops::store and ops::copy_slots.
#include <algorithm>

#include "base/host_tensor.h"
#include "kvx/ops.h"
#include "ops/checks.h"
#include "ops/encoded_rows.h"

namespace kvx::ops {
namespace {

// Returns how many slots the pool has.
int64_t checked_slots(const OpChecks& checks, const char* name, const Tensor& rows,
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
                    pool.dtype.name(), ". store copies bytes: cast or quantize ", name,
                    " first, or name the pool's format.");
  }
  checks.pool(pool_name, pool);
  return row_axes == 2 ? pool.shape[0] * pool.shape[1] : pool.shape[0];
}

}  // namespace

void store(const Tensor& k, const Tensor& v, const Tensor& k_pool, const Tensor& v_pool,
           const Tensor& slots) {
  Device& device = device_for(&k_pool);
  const OpChecks checks("store", device);
  const int64_t key_slots = checked_slots(checks, "k", k, "k_pool", k_pool);
  const int64_t value_slots = checked_slots(checks, "v", v, "v_pool", v_pool);
  if (k.shape[0] != v.shape[0]) {
    fail("store: k has ", k.shape[0], " rows but v has ", v.shape[0],
         ". They must be the same tokens.");
  }
  checks.indices("slots", slots, k.shape[0], "row of k");
  const Tensor rows[] = {k, v};
  const Tensor pools[] = {k_pool, v_pool};
  StoreRowsJob job{rows, pools, slots, std::min(key_slots, value_slots)};
  if (all_on_host({&slots})) {
    const std::vector<int64_t> targets = checks.read_indices("slots", &slots);
    std::vector<RowMove>& moves = job.moves.emplace();
    moves.reserve(targets.size());
    for (int64_t row = 0; row < k.shape[0]; ++row) {
      if (targets[row] == -1) continue;
      const int64_t slot =
          checks.checked_index("slots", targets, row, job.pool_slots, "slots in the pools");
      moves.push_back({slot, row});
    }
    if (moves.size() > 1) keep_last_moves(moves);
  }
  device.operations()->store_rows(std::move(job));
}

void store(const Tensor& k, const Tensor& v, const Tensor& k_pool, const Tensor& v_pool,
           const Tensor& slots, const PoolFormats& formats, const PoolScales& scales) {
  const OpChecks checks("store", device_for(&k_pool));
  const EncodedRows keys = encode_rows(checks, kKeyNames, k, k_pool, formats.keys, scales.keys);
  const EncodedRows values =
      encode_rows(checks, kValueNames, v, v_pool, formats.values, scales.values);
  store(keys.codes.rows, values.codes.rows, keys.codes.pool, values.codes.pool, slots);
  if (!keys.scales && !values.scales) return;
  // A store takes two pools, so one that is alone goes twice.
  const RowsForPool& first = keys.scales ? *keys.scales : *values.scales;
  const RowsForPool& second = values.scales ? *values.scales : first;
  store(first.rows, second.rows, first.pool, second.pool, slots);
}

void copy_slots(std::span<const Tensor> pools, const Tensor& dst, const Tensor& src) {
  Device& device = device_for(pools.empty() ? &dst : &pools[0]);
  const OpChecks checks("copy_slots", device);
  CopyRowsJob job{pools, dst, src, INT64_MAX};
  for (size_t i = 0; i < pools.size(); ++i) {
    const std::string name = entry_name("pools", i);
    checks.axes(name.c_str(), pools[i], std::max(pools[i].ndim, 1), "(slots, ...)");
    checks.pool(name.c_str(), pools[i]);
    job.pool_slots = std::min(job.pool_slots, pools[i].shape[0]);
  }
  checks.indices("dst", dst);
  checks.indices("src", src, dst.size(), "entry of dst");
  if (all_on_host({&dst, &src})) {
    const std::vector<int64_t> to = checks.read_indices("dst", &dst);
    const std::vector<int64_t> from = checks.read_indices("src", &src);
    std::vector<RowMove>& moves = job.moves.emplace(to.size());
    for (int64_t i = 0; i < std::ssize(moves); ++i) {
      moves[i].to =
          checks.checked_index("dst", to, i, job.pool_slots, "slots in the smallest pool");
      moves[i].from =
          checks.checked_index("src", from, i, job.pool_slots, "slots in the smallest pool");
    }
  }
  device.operations()->copy_rows(std::move(job));
}

}  // namespace kvx::ops
