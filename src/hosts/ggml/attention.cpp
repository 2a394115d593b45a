#include "hosts/ggml/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <exception>
#include <optional>
#include <vector>

#include "hosts/ggml/team.h"
#include "hosts/precision.h"
#include "kvx/ops.h"

namespace kvx::ggml {
namespace {

// How kvx reads the rows of one of ggml's types: in groups of so many values and bytes.
struct RowType {
  Type type;
  Format format;
  int64_t values;
  int64_t bytes;
  size_t alignment;
};

constexpr RowType kRowTypes[] = {{Type::kF32, Format::kFloat32, 1, 4, 4},
                                 {Type::kF16, Format::kFloat16, 1, 2, 2},
                                 {Type::kBF16, Format::kBFloat16, 1, 2, 2},
                                 {Type::kQ8_0, Format::kQ8_0, 32, 34, 2},
                                 {Type::kQ4_0, Format::kQ4_0, 32, 18, 2}};

const RowType* row_type_of(const Node& node) {
  const RowType* const found = std::ranges::find(kRowTypes, node.type, &RowType::type);
  return found == std::end(kRowTypes) ? nullptr : found;
}

AttentionParameters parameters_of(const Node& attention) {
  AttentionParameters parameters;
  std::memcpy(&parameters, attention.parameters, sizeof parameters);
  return parameters;
}

bool has_plain_rows(const Node& node, size_t element_bytes, size_t alignment) {
  const auto is_aligned = [&](size_t bytes) { return bytes % alignment == 0; };
  return node.data && node.strides[0] == element_bytes &&
         is_aligned(reinterpret_cast<uintptr_t>(node.data)) &&
         std::ranges::all_of(node.strides, is_aligned);
}

bool is_plain(const Node& node, Type type, size_t element_bytes) {
  return node.type == type && has_plain_rows(node, element_bytes, element_bytes);
}

bool has_unknown_inputs(const Api& api, const Node& attention) {
  const int known_sources = api.flash_attn_ext_rows ? kKnownSources : kRows;
  constexpr size_t kKnownParameters = sizeof(AttentionParameters) / sizeof(int32_t);
  return std::ranges::any_of(std::span(attention.sources).subspan(known_sources),
                             std::identity()) ||
         std::ranges::any_of(std::span(attention.parameters).subspan(kKnownParameters),
                             std::identity());
}

// These are the limits of ops::paged_attention.
bool is_within_limits(const Node& attention) {
  const Node& q = *attention.sources[kQueries];
  const Node& v = *attention.sources[kValues];
  const AttentionParameters parameters = parameters_of(attention);
  const float softcap = parameters.softcap;
  return q.sizes[0] <= 2048 && v.sizes[0] <= 2048 && q.sizes[2] <= 4096 &&
         q.sizes[1] <= INT32_MAX && v.sizes[1] <= INT32_MAX && std::isfinite(parameters.scale) &&
         parameters.alibi <= 64 && (softcap == 0 || (softcap >= 1e-30 && softcap <= 1e30));
}

bool has_known_shapes(const Node& attention) {
  const Node& q = *attention.sources[kQueries];
  const Node& k = *attention.sources[kKeys];
  const Node& v = *attention.sources[kValues];
  const auto has_elements = [](const Node& node) { return std::ranges::min(node.sizes) > 0; };
  const int64_t result_sizes[] = {v.sizes[0], q.sizes[2], q.sizes[1], q.sizes[3]};
  return has_elements(q) && has_elements(k) && has_elements(v) && k.sizes[0] == q.sizes[0] &&
         std::equal(k.sizes + 1, k.sizes + 4, v.sizes + 1) && q.sizes[2] % k.sizes[2] == 0 &&
         q.sizes[3] % k.sizes[3] == 0 && std::ranges::equal(attention.sizes, result_sizes);
}

bool has_known_mask(const Node& attention) {
  const Node& q = *attention.sources[kQueries];
  const Node* const mask = attention.sources[kMask];
  const Node* const rows = attention.sources[kRows];
  if (!mask) return !rows;
  if (!is_plain(*mask, Type::kF16, 2) || mask->sizes[1] < q.sizes[1] || mask->sizes[3] < 1 ||
      (mask->sizes[2] != 1 && mask->sizes[2] != q.sizes[2])) {
    return false;
  }
  if (!rows) return mask->sizes[0] >= attention.sources[kKeys]->sizes[1];
  return is_plain(*rows, Type::kI32, 4) && rows->sizes[0] == mask->sizes[0] &&
         rows->sizes[0] <= INT32_MAX && rows->sizes[1] == q.sizes[3];
}

// An axis of a kvx tensor, as a part of one of ggml's.
struct Axis {
  int64_t size;
  size_t stride;  // in bytes
};

// Describes [outer, middle, inner, row], where a row is contiguous.
Tensor view(std::byte* start, DType dtype, Axis outer, Axis middle, Axis inner, int64_t row) {
  Tensor tensor(start, dtype, {outer.size, middle.size, inner.size, row});
  tensor.strides[0] = outer.stride / dtype.bytes();
  tensor.strides[1] = middle.stride / dtype.bytes();
  tensor.strides[2] = inner.stride / dtype.bytes();
  return tensor;
}

constexpr Axis kSingle = {1, 0};

// A pool has one block, with the piece's cells. With a list of either kind, each cell is a block.
Tensor pool_of(const Node& attention, Source source, const Piece& piece) {
  const Node& cells = *attention.sources[source];
  const RowType& type = *row_type_of(cells);
  const int64_t streams_per_pool = attention.sizes[3] / cells.sizes[3];
  std::byte* const start = cells.data + piece.stream / streams_per_pool * cells.strides[3];
  const Axis heads = {cells.sizes[2], cells.strides[2]};
  const int64_t row_bytes = cells.sizes[0] / type.values * type.bytes;
  if (attention.sources[kRows] || !piece.listed.empty()) {
    return view(start, kUInt8, {cells.sizes[1], cells.strides[1]}, kSingle, heads, row_bytes);
  }
  const Axis slots = {cells.sizes[1] - piece.begin, cells.strides[1]};
  return view(start + piece.begin * slots.stride, kUInt8, kSingle, slots, heads, row_bytes);
}

std::vector<int32_t> blocks_of(const Node& attention, const Piece& piece) {
  const Node* const rows = attention.sources[kRows];
  if (!rows) return piece.listed.empty() ? std::vector<int32_t>{0} : piece.listed;
  const auto* const cells =
      reinterpret_cast<const int32_t*>(rows->data + piece.stream * rows->strides[1]);
  std::vector<int32_t> blocks(piece.end - piece.begin);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int64_t column = piece.listed.empty() ? piece.begin + i : piece.listed[i];
    // The mask hides the padding, so any cell can stand for it.
    blocks[i] = std::max(cells[column], 0);
  }
  return blocks;
}

// kvx takes the tokens before a mask as visible, so this leaves out the columns that are all 0.
std::optional<Tensor> mask_of(const Node& attention, const Piece& piece) {
  const int64_t columns = piece.end - piece.masked_from;
  if (columns == 0) return std::nullopt;
  if (!piece.listed.empty()) {
    return Tensor(const_cast<uint16_t*>(piece.terms.data()), kFloat16,
                  {1, 1, piece.queries, columns});
  }
  const Node& mask = *attention.sources[kMask];
  std::byte* const start = mask.data + piece.stream % mask.sizes[3] * mask.strides[3] +
                           piece.first_query * mask.strides[1] +
                           piece.masked_from * mask.strides[0];
  return view(start, kFloat16, kSingle, {mask.sizes[2], mask.strides[2]},
              {piece.queries, mask.strides[1]}, columns);
}

// Describes the piece's queries, or its results, whose two middle axes are swapped.
Tensor rows_of(const Node& node, int query_axis, const Piece& piece) {
  const int head_axis = 3 - query_axis;
  std::byte* const start =
      node.data + piece.stream * node.strides[3] + piece.first_query * node.strides[query_axis];
  return view(start, kFloat32, kSingle, {piece.queries, node.strides[query_axis]},
              {node.sizes[head_axis], node.strides[head_axis]}, node.sizes[0]);
}

void attend_piece(const Node& attention, const Piece& piece, ThreadHost& threads) {
  const AttentionParameters parameters = parameters_of(attention);
  const Tensor out = rows_of(attention, 2, piece);
  const std::optional<Tensor> mask = mask_of(attention, piece);
  std::optional<Tensor> sinks;
  if (const Node* const logits = attention.sources[kSinks]) {
    sinks = Tensor(logits->data, kFloat32, {logits->sizes[0]});
  }
  const bool has_alibi = mask && parameters.alibi > 0;
  AttendOptions options{.causal = false, .scale = parameters.scale, .out = &out};
  if (mask) options.mask = &*mask;
  if (sinks) options.sink_logits = &*sinks;
  if (parameters.softcap != 0) options.softcap = parameters.softcap;
  if (has_alibi) options.alibi = parameters.alibi;
  const ops::PoolOptions pools{.formats = {row_type_of(*attention.sources[kKeys])->format,
                                           row_type_of(*attention.sources[kValues])->format},
                               .alibi_from_mask = has_alibi,
                               .precision = hosts::chosen_precision()};

  std::vector<int32_t> blocks = blocks_of(attention, piece);
  int64_t length = piece.end - piece.begin;
  const ScopedThreadHost lent(&threads);
  ops::paged_attention(rows_of(*attention.sources[kQueries], 1, piece),
                       pool_of(attention, kKeys, piece), pool_of(attention, kValues, piece),
                       Tensor(blocks.data(), kInt32, {1, std::ssize(blocks)}),
                       Tensor(&length, kInt64, {1}), options, pools);
}

// Gives each piece to one thread.
void attend_side_by_side(const Node& attention, std::span<const Piece> pieces,
                         ThreadHost& threads) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr error;
  auto take_pieces = [&] {
    try {
      OneThread alone;
      for (size_t i = next++; i < pieces.size(); i = next++) {
        attend_piece(attention, pieces[i], alone);
      }
    } catch (...) {
      if (!has_failed.exchange(true)) error = std::current_exception();
    }
  };
  const auto call = [](void* function) { (*static_cast<decltype(take_pieces)*>(function))(); };
  threads.run(threads.threads(), call, &take_pieces);
  if (error) std::rethrow_exception(error);
}

// About how many threads kvx's kernels can keep busy with one piece.
int64_t useful_threads(const Node& attention, const Piece& piece) {
  constexpr int64_t kTaskColumns = 256;
  constexpr int64_t kTaskRows = 32;
  constexpr int64_t kProductsPerThread = 1 << 16;
  const Node& q = *attention.sources[kQueries];
  const int64_t kv_heads = attention.sources[kKeys]->sizes[2];
  const int64_t rows = piece.queries * q.sizes[2];
  const int64_t columns = piece.end - piece.begin;
  const int64_t tasks =
      std::max(rows / kTaskRows, kv_heads) * std::max<int64_t>(columns / kTaskColumns, 1);
  return std::clamp<int64_t>(rows * columns * q.sizes[0] / kProductsPerThread, 1, tasks);
}

// Returns how many of the first pieces all the threads should share, one after the other, for the
// node to end soonest. Each of the rest goes to one thread.
size_t count_shared(const Node& attention, std::span<const Piece> pieces, int64_t threads) {
  // Whole pieces seldom divide evenly among the threads.
  constexpr double kUnevenness = 1.25;
  double work_left = 0;
  for (const Piece& piece : pieces) work_left += piece.work();
  double shared_time = 0;
  double best_time = HUGE_VAL;
  size_t best_count = 0;
  for (size_t count = 0; count < pieces.size(); ++count) {
    const double work = pieces[count].work();
    const double time = shared_time + std::max(work, kUnevenness * work_left / threads);
    if (time < best_time) {
      best_time = time;
      best_count = count;
    }
    shared_time += work / std::min(useful_threads(attention, pieces[count]), threads);
    work_left -= work;
  }
  return shared_time <= best_time ? pieces.size() : best_count;
}

}  // namespace

std::string why_declined(const Api& api, const Node& attention) {
  if (has_unknown_inputs(api, attention)) return "it has an input that kvx does not know";
  for (const Source source : {kKeys, kValues}) {
    const Node& cells = *attention.sources[source];
    const RowType* const type = row_type_of(cells);
    if (!type) {
      return std::string("its cache is ") + api.type_name(cells.type) +
             ", and kvx reads f32, f16, bf16, q8_0 and q4_0";
    }
    if (!has_plain_rows(cells, type->bytes, type->alignment)) {
      return "the rows of its cache are not contiguous";
    }
  }
  const Node& q = *attention.sources[kQueries];
  const Node* const sinks = attention.sources[kSinks];
  if (!is_plain(q, Type::kF32, 4) || !is_plain(attention, Type::kF32, 4) ||
      (sinks && (!is_plain(*sinks, Type::kF32, 4) || sinks->sizes[0] != q.sizes[2]))) {
    return "its queries, sinks or results are not rows of f32";
  }
  if (!has_known_shapes(attention)) return "its keys and values have shapes that kvx does not take";
  if (!has_known_mask(attention)) return "its mask has a shape or a type that kvx does not take";
  if (!is_within_limits(attention)) return "its sizes or parameters are past kvx's limits";
  return {};
}

void attend(const Node& attention, std::span<const Piece> pieces, ThreadHost& threads) {
  const size_t shared = count_shared(attention, pieces, threads.threads());
  for (const Piece& piece : pieces.first(shared)) attend_piece(attention, piece, threads);
  if (shared < pieces.size()) attend_side_by_side(attention, pieces.subspan(shared), threads);
}

}  // namespace kvx::ggml
