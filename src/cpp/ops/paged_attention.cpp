// ops::paged_attention.
#include <algorithm>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "base/interruption.h"
#include "cache/attend/attend_call.h"
#include "cache/attend/long_call.h"
#include "kvx/ops.h"
#include "ops/caller_pool.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

// Returns the first token after the sinks that each sequence's queries may see. The positions may
// still be anything here: AttendCall checks them afterwards.
std::vector<int64_t> oldest_needed(const OpChecks& checks, std::span<const int64_t> lengths,
                                   int64_t queries, int64_t window, const Tensor* given_positions) {
  const std::vector<int64_t> positions = checks.read_indices("positions", given_positions);
  const int64_t placed = positions.empty() ? 0 : axis_from_end(*given_positions, 1).size;
  std::vector<int64_t> oldest;
  for (size_t sequence = 0; sequence < lengths.size(); ++sequence) {
    const int64_t length = std::clamp<int64_t>(lengths[sequence], 0, kMaxTokens);
    int64_t first_query = length - queries;
    for (int64_t i = std::max<int64_t>(placed - queries, 0); i < placed; ++i) {
      // One row of positions may serve all sequences.
      const int64_t position = positions[(sequence * placed + i) % positions.size()];
      first_query = std::min(first_query, std::max<int64_t>(position, 0));
    }
    oldest.push_back(std::min(first_query + 1 - window, length - placed));
  }
  return oldest;
}

// Makes the segments from a table on the host, and keeps their blocks in `blocks`. With a window,
// it leaves out the entries that hold only tokens before `oldest`, which the caller may have freed.
std::vector<Segment> read_segments(const CallerTable& table, std::span<const int64_t> lengths,
                                   int64_t queries, int64_t block_size, int64_t sink_tokens,
                                   std::span<const int64_t> oldest, std::vector<int32_t>& blocks) {
  std::vector<Segment> segments;
  const int64_t sink_blocks = ceil_div(sink_tokens, block_size);
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    const int64_t length = lengths[i];
    if (length < 0 || length > kMaxTokens || ceil_div(length, block_size) > table.width()) {
      fail<std::out_of_range>("paged_attention: lengths[", i, "] is ", length,
                              " but block_table has room for 0 to ", table.width(), " blocks of ",
                              block_size, " tokens.");
    }
    const int64_t first_needed = oldest.empty() ? 0 : oldest[i] / block_size;
    const int64_t gap = std::max<int64_t>(first_needed - sink_blocks, 0);
    for (int64_t entry = 0; entry < ceil_div(length, block_size) - gap; ++entry) {
      const int64_t column = entry < sink_blocks ? entry : entry + gap;
      blocks.push_back(static_cast<int32_t>(table.block(i, column)));
    }
    segments.push_back({.blocks = nullptr,
                        .end = length - gap * block_size,
                        .count = queries,
                        .batch = i,
                        .first = 0,
                        .gap_begin = sink_blocks * block_size,
                        .gap = gap * block_size});
  }
  const int32_t* next = blocks.data();
  for (Segment& segment : segments) {
    segment.blocks = next;
    next += ceil_div(segment.end, block_size);
  }
  return segments;
}

// Makes the segments for a table that only the device can read: each has the greatest length
// allowed.
std::vector<Segment> longest_segments(const CallerTable& table, int64_t queries, int64_t block_size,
                                      const AttendOptions& options, bool has_window) {
  int64_t most = std::min(std::min(table.width(), kMaxTokens) * block_size, kMaxTokens);
  // With a window, a mask that comes without positions must cover all tokens.
  const int64_t masked = options.mask ? axis_from_end(*options.mask, 1).size : 0;
  if (has_window && !options.positions && masked > 1) most = std::min(most, masked);
  std::vector<Segment> segments;
  for (int64_t i = 0; i < table.sequences(); ++i) {
    segments.push_back({.blocks = nullptr, .end = most, .count = queries, .batch = i, .first = 0});
  }
  return segments;
}

void check_window(const PoolOptions& options) {
  if (options.window) check_within("paged_attention", "window", *options.window, 1, kMaxTokens);
  if (options.sink_tokens < 0 || options.sink_tokens > (options.window ? kMaxTokens : 0)) {
    fail("paged_attention: sink_tokens is ", options.sink_tokens, " but must be from 0 to ",
         kMaxTokens, ", and needs a window.");
  }
}

double work_of(const AttendJob& job) {
  double work = 0;
  for (const Segment& segment : job.segments) {
    const int64_t tokens = std::min(segment.end, most_seen_tokens(job.rule));
    work += core::attention_work(segment.count, tokens, job.query_heads, job.keys.heads,
                                 job.keys.dim + job.values.dim);
  }
  return work;
}

}  // namespace

Attention paged_attention(const Tensor& q, const Tensor& k_pool, const Tensor& v_pool,
                          const Tensor& block_table, const Tensor& lengths,
                          const AttendOptions& options, const PoolOptions& pools) {
  Device& device = device_for(&k_pool);
  const OpChecks checks("paged_attention", device);
  if (options.k || options.v) fail("paged_attention: it takes no k or v. Call store first.");
  if (options.sparse || options.blocks || options.importance) {
    fail("paged_attention: it takes no sparse, blocks or importance, which need a cache.",
         " Use a mask.");
  }
  if (pools.alibi_from_mask && (!options.alibi || !options.mask || options.mask->dtype == kBool)) {
    fail("paged_attention: alibi_from_mask needs alibi, and a mask of floats. Pass both.");
  }
  const int64_t query_dim = axis_from_end(q, 1).size;
  const CallerPool keys(checks, "k_pool", k_pool, pools.formats.keys, query_dim, "key_scale",
                        pools.key_scale);
  const CallerPool values(checks, "v_pool", v_pool, pools.formats.values, query_dim, "value_scale",
                          pools.value_scale);
  checks.same_shape("v_pool", v_pool,
                    {nullptr,
                     v_pool.dtype,
                     {k_pool.shape[0], k_pool.shape[1], k_pool.shape[2], v_pool.shape[3]}});
  check_window(pools);
  precision_name(pools.precision);  // This throws for a value that is no Precision.
  const CallerTable table(checks, block_table, k_pool.shape[0]);
  checks.indices("lengths", lengths, table.sequences(), "row of block_table");
  checks.floats("q", q);
  checks.axes("q", q, 4, "(batch, queries, heads, dim)");
  checks.token_shape("q", q, -1, table.sequences(), keys.rows().heads, keys.rows().dim, true);
  if (options.out && (may_overlap(*options.out, k_pool) || may_overlap(*options.out, v_pool))) {
    fail("paged_attention: out lies within a pool. Give it memory of its own.");
  }

  const int64_t queries = q.shape[1];
  const int64_t block_size = k_pool.shape[1];
  const bool host_reads_tables = all_on_host({&block_table, &lengths});
  std::vector<int32_t> blocks;
  std::vector<Segment> segments;
  if (host_reads_tables) {
    const std::vector<int64_t> held = checks.read_indices("lengths", &lengths);
    std::vector<int64_t> oldest;
    if (pools.window)
      oldest = oldest_needed(checks, held, queries, *pools.window, options.positions);
    segments = read_segments(table, held, queries, block_size, pools.sink_tokens, oldest, blocks);
  } else {
    segments = longest_segments(table, queries, block_size, options, pools.window.has_value());
  }
  std::vector<int64_t> positions;
  core::AttendCall call(checks, q, options, segments, keys.rows().dim, true);
  call.set_window(pools.window.value_or(0), pools.sink_tokens, positions);
  call.set_results(values.rows().dim);
  call.job().rule.alibi_from_mask = pools.alibi_from_mask;
  call.job().precision = pools.precision;
  call.job().keys = keys.rows();
  call.job().values = values.rows();
  const DeviceTables device_tables{block_table, lengths, k_pool.shape[0]};
  const auto run = [&] {
    device.operations()->attend(call.job(), host_reads_tables ? nullptr : &device_tables);
  };
  if (core::should_be_stoppable(device, work_of(call.job()))) {
    const StoppableKernels kernels;
    core::ResultBackup results(q, options);
    run();
    kernels.throw_if_stopped();
    results.dismiss();
  } else {
    run();
  }
  return call.take_results();
}

}  // namespace kvx::ops
