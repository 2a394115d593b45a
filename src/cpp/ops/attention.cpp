// paged_attention, merge_attention and rotate.

#include <algorithm>

#include "backend/devices.h"
#include "backend/limits.h"
#include "base/host_tensor.h"
#include "cache/attend/attend_call.h"
#include "formats/table.h"
#include "kvx/ops.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

// A caller's pool as the kernels see it, and the scales that it points to.
class CallerPool {
 public:
  CallerPool(const OpChecks& checks, const char* name, const Tensor& codes, const char* scale_name,
             const Tensor* scale) {
    checks.resident(name, codes);
    checks.axes(name, codes, 4, "(blocks, block_size, heads, dim)");
    const auto format = std::ranges::find_if(kFormats, [&](const FormatInfo& row) {
      return row.code_type == codes.dtype && row.row_shape == RowShape::kAnySize;
    });
    if (format == std::end(kFormats)) {
      fail<TypeError>(
          "paged_attention: ", name, " is ", codes.dtype.name(),
          " but must be float32, float16, bfloat16, int8 or float8_e4m3fn. View it as one.");
    }
    const int64_t heads = codes.shape[2], dim = codes.shape[3], item = codes.dtype.bytes();
    if (codes.shape[0] > kMaxBlocks || codes.shape[1] < 1 || codes.shape[1] > kMaxTokens ||
        heads < 1 || heads > kMaxHeads || dim < 1 || dim > kMaxDim) {
      fail("paged_attention: ", name, " has shape ", shape_text(codes),
           " but needs a block size of 1 or more, 1 to ", kMaxHeads, " heads and a size from 1 to ",
           kMaxDim, ".");
    }
    if (dim > 1 && codes.strides[3] != 1 && codes.size() > 0) {
      fail("paged_attention: the last axis of ", name, " has stride ", codes.strides[3],
           ", but the kernels read rows in place. Make that axis contiguous.");
    }
    pool = {.format = format->format,
            .heads = static_cast<int>(heads),
            .dim = static_cast<int>(dim),
            .block_size = codes.shape[1],
            .codes = codes.bytes(),
            .block_stride = codes.strides[0] * item,
            .slot_stride = codes.strides[1] * item,
            .head_stride = (heads > 1 ? codes.strides[2] : dim) * item,
            .memory = checks.device};
    if (scale ? format->scaling == Scaling::kNone : format->scaling == Scaling::kPerToken) {
      fail("paged_attention: ", name, " is ", codes.dtype.name(), ", which ",
           scale ? "takes no " : "needs ", scale_name, ". Scales are for int8 and fp8 pools.");
    }
    if (scale) set_scales(checks, scale_name, *scale, codes);
  }

  StoredRows pool;

 private:
  void set_scales(const OpChecks& checks, const char* name, Tensor scale, const Tensor& codes) {
    checks.reachable(name, scale);
    if (scale.dtype != kFloat32) {
      fail<TypeError>("paged_attention: ", name, " is ", scale.dtype.name(),
                      " but must be float32.");
    }
    if (scale.ndim <= 1 && scale.size() == 1) {
      scale.ndim = 1;
      scale.shape[0] = pool.heads;
      scale.strides[0] = 0;
    }
    const bool per_token = scale.ndim > 1;
    checks.same_shape(name, scale,
                      per_token
                          ? Tensor(nullptr, kFloat32, {codes.shape[0], codes.shape[1], pool.heads})
                          : Tensor(nullptr, kFloat32, {pool.heads}));
    const bool in_place = (pool.heads == 1 || scale.strides[scale.ndim - 1] == 1) &&
                          reinterpret_cast<uintptr_t>(scale.bytes()) % sizeof(float) == 0 &&
                          same_device(scale.device, checks.device);
    scales_ = in_place ? scale : copy_to(scale, checks.device);
    pool.scales = reinterpret_cast<float*>(scales_.bytes());
    pool.scale_block_stride = per_token ? scales_.strides[0] : 0;
    pool.scale_slot_stride = per_token ? scales_.strides[1] : 0;
  }

  Tensor scales_;
};

// The first token after the sinks that each sequence's queries may see. AttendCall checks the
// positions afterwards.
std::vector<int64_t> oldest_needed(const OpChecks& checks, std::span<const int64_t> lengths,
                                   int64_t queries, int64_t window, const Tensor* positions) {
  std::vector<int64_t> given, oldest;
  if (positions) checks.append_integers("positions", *positions, given);
  const int64_t newest = given.empty() ? 0 : axis_from_end(*positions, 1).size;
  for (const int64_t held : lengths) {
    const int64_t length = std::clamp<int64_t>(held, 0, kMaxTokens);
    int64_t first = length - queries;
    for (int64_t i = std::max<int64_t>(newest - queries, 0); i < newest; ++i) {
      first = std::clamp<int64_t>(given[(oldest.size() * newest + i) % given.size()],
                                  std::min<int64_t>(first, 0), first);
    }
    oldest.push_back(std::min(first + 1 - window, length - newest));
  }
  return oldest;
}

// Copies the entries in use to `blocks`, leaving out those that only hold tokens before the window.
std::vector<Segment> read_tables(const CallerTable& table, std::span<const int64_t> lengths,
                                 int64_t queries, int64_t block_size, const PoolOptions& options,
                                 std::span<const int64_t> oldest, std::vector<int32_t>& blocks) {
  std::vector<Segment> segments;
  const int64_t sink_blocks = ceil_div(options.sink_tokens, block_size);
  for (int64_t i = 0; i < std::ssize(lengths); ++i) {
    const int64_t length = lengths[i];
    if (length < 0 || length > kMaxTokens || ceil_div(length, block_size) > table.width()) {
      fail<std::out_of_range>("paged_attention: lengths[", i, "] is ", length,
                              " but block_table has room for 0 to ", table.width(), " blocks of ",
                              block_size, " tokens.");
    }
    const int64_t first = oldest.empty() ? 0 : oldest[i] / block_size;
    const int64_t gap = std::max<int64_t>(first - sink_blocks, 0);
    for (int64_t entry = 0; entry < ceil_div(length, block_size) - gap; ++entry) {
      blocks.push_back(
          static_cast<int32_t>(table.block(i, entry < sink_blocks ? entry : entry + gap)));
    }
    segments.push_back({nullptr, length - gap * block_size, queries, i, 0, sink_blocks * block_size,
                        gap * block_size});
  }
  const int32_t* next = blocks.data();
  for (Segment& segment : segments) {
    segment.blocks = next;
    next += ceil_div(segment.end, block_size);
  }
  return segments;
}

// For tables that only the GPU can read: each segment has the greatest length allowed.
std::vector<Segment> longest_segments(const CallerTable& table, int64_t queries, int64_t block_size,
                                      const AttendOptions& options, bool has_window) {
  int64_t most = std::min(std::min(table.width(), kMaxTokens) * block_size, kMaxTokens);
  // With a window, a mask that comes without positions must cover all tokens.
  const int64_t masked = options.mask ? axis_from_end(*options.mask, 1).size : 0;
  if (has_window && !options.positions && masked > 1) most = std::min(most, masked);
  std::vector<Segment> segments;
  for (int64_t i = 0; i < table.sequences(); ++i)
    segments.push_back({nullptr, most, queries, i, 0});
  return segments;
}

void check_window(const PoolOptions& options) {
  if (options.window) check_within("paged_attention", "window", *options.window, 1, kMaxTokens);
  if (options.sink_tokens < 0 || options.sink_tokens > (options.window ? kMaxTokens : 0)) {
    fail("paged_attention: sink_tokens is ", options.sink_tokens, " but must be from 0 to ",
         kMaxTokens, ", and needs a window.");
  }
}

int checked_width(const char* operation, const char* name, const Tensor& tensor) {
  const int64_t dim = tensor.ndim ? tensor.shape[tensor.ndim - 1] : 0;
  if (dim >= 1 && dim <= kMaxDim) return static_cast<int>(dim);
  fail(operation, ": ", name, " has shape ", shape_text(tensor),
       " but its last axis must have a size from 1 to ", kMaxDim, ".");
}

}  // namespace

Attention paged_attention(const Tensor& q, const Tensor& k_pool, const Tensor& v_pool,
                          const Tensor& block_table, const Tensor& lengths,
                          const AttendOptions& options, const PoolOptions& pools) {
  const OpChecks checks("paged_attention", device_for(&k_pool));
  if (options.k || options.v) fail("paged_attention: it takes no k or v. Call store first.");
  if (options.sparse || options.blocks || options.importance) {
    fail(
        "paged_attention: it takes no sparse, blocks or importance, which need a cache. Use a "
        "mask.");
  }
  const CallerPool keys(checks, "k_pool", k_pool, "key_scale", pools.key_scale);
  const CallerPool values(checks, "v_pool", v_pool, "value_scale", pools.value_scale);
  checks.same_shape("v_pool", v_pool,
                    {nullptr,
                     v_pool.dtype,
                     {k_pool.shape[0], k_pool.shape[1], k_pool.shape[2], v_pool.shape[3]}});
  check_window(pools);
  const CallerTable table(checks, block_table, k_pool.shape[0]);
  checks.indices("lengths", lengths, table.sequences(), "row of block_table");
  checks.floats("q", q);
  checks.axes("q", q, 4, "(batch, queries, heads, dim)");
  checks.token_shape("q", q, -1, table.sequences(), keys.pool.heads, keys.pool.dim, true);
  if (options.out && (may_overlap(*options.out, k_pool) || may_overlap(*options.out, v_pool))) {
    fail("paged_attention: out lies within a pool. Give it memory of its own.");
  }

  const DeviceTables tables{block_table, lengths, k_pool.shape[0]};
  const bool gpu_reads_tables = !all_on_host({&block_table, &lengths});
  std::vector<int32_t> blocks;
  std::vector<Segment> segments;
  if (gpu_reads_tables) {
    segments =
        longest_segments(table, q.shape[1], k_pool.shape[1], options, pools.window.has_value());
  } else {
    const std::vector<int64_t> held = checks.list("lengths", &lengths);
    std::vector<int64_t> oldest;
    if (pools.window)
      oldest = oldest_needed(checks, held, q.shape[1], *pools.window, options.positions);
    segments = read_tables(table, held, q.shape[1], k_pool.shape[1], pools, oldest, blocks);
  }
  std::vector<int64_t> positions;
  core::AttendCall call(checks, q, options, segments, keys.pool.dim, true);
  call.set_window(pools.window.value_or(0), pools.sink_tokens, positions,
                  [](const Segment&, int64_t position) { return position; });
  call.set_results(values.pool.dim, allocate_like);
  call.job.keys = keys.pool;
  call.job.values = values.pool;
  checks.operations.attend(call.job, gpu_reads_tables ? &tables : nullptr);
  return call.finish();
}

Attention merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses) {
  const OpChecks checks("merge_attention", device_for(outs.empty() ? nullptr : &outs[0]));
  if (outs.empty() || outs.size() != lses.size()) {
    fail("merge_attention: there are ", outs.size(), " outs and ", lses.size(),
         " lses. Give at least one out, and an lse for each.");
  }
  const int dim = checked_width("merge_attention", "outs[0]", outs[0]);
  checks.axes("outs[0]", outs[0], std::clamp(outs[0].ndim, 2, 4),
              "((batch,) (queries,) heads, dim)");
  const Attention shapes = core::AttendCall::result_shapes(outs[0], dim);
  std::vector<TensorRows> out_rows, lse_rows;
  for (size_t i = 0; i < outs.size(); ++i) {
    const std::string out = "outs[" + std::to_string(i) + "]",
                      lse = "lses[" + std::to_string(i) + "]";
    checks.floats(out.c_str(), outs[i]);
    checks.same_shape(out.c_str(), outs[i], shapes.out);
    checks.numbers(lse.c_str(), lses[i]);
    checks.same_shape(lse.c_str(), lses[i], *shapes.lse);
    out_rows.push_back(as_rows(outs[i]));
    lse_rows.push_back(as_head_numbers(lses[i]));
  }
  Attention result{allocate_like(shapes.out), allocate_like(*shapes.lse)};
  const MergeJob job{out_rows, lse_rows, as_rows(result.out), as_head_numbers(*result.lse), dim};
  checks.operations.merge(job);
  return result;
}

Tensor rotate(const Tensor& x) {
  const OpChecks checks("rotate", device_for(&x));
  checks.floats("x", x);
  checked_width("rotate", "x", x);
  Tensor result = copy_to(x, checks.device);
  checks.operations.rotate(result);
  return result;
}

}  // namespace kvx::ops
