#include "cache/centring/centring_step.h"

#include <algorithm>
#include <array>

#include "backend/devices.h"
#include "cache/centring/calibration.h"
#include "cache/sparse/summaries.h"

namespace kvx::core {
namespace {

// Tokens are encoded again this many at a time, in whole cohorts.
constexpr int64_t kPieceTokens = 16 * kMostCohortTokens;

// Returns some tokens of one entry of a caller's tensor, as [tokens, heads, dim].
Tensor tokens_of(const Tensor& tensor, int64_t batch, TokenRange tokens) {
  Tensor part = tensor;
  part.ndim = 3;
  std::copy_n(tensor.shape.begin() + tensor.ndim - 3, 3, part.shape.begin());
  std::copy_n(tensor.strides.begin() + tensor.ndim - 3, 3, part.strides.begin());
  const int64_t entry = tensor.ndim == 4 ? batch * tensor.strides[0] : 0;
  part.byte_offset += (entry + tokens.begin * part.strides[0]) * tensor.dtype.bytes();
  part.shape[0] = tokens.size();
  return part;
}

// Rounds numbers as their exact copies would be, so that it does not matter whether they come from
// those.
void round_as_copies(std::vector<float>& numbers) {
  std::vector<uint16_t> halves(numbers.size());
  auto* const bytes = reinterpret_cast<std::byte*>(halves.data());
  host_device().narrow(bytes, kFloat16, numbers.data(), std::ssize(numbers));
  host_device().widen(numbers.data(), bytes, kFloat16, std::ssize(numbers));
}

bool has_copies(const ExactCopy& copy, TokenRange tokens) {
  return tokens.end <= copy.first_end() || tokens.begin >= copy.latest_begin() ||
         copy.first_end() == copy.latest_begin();
}

}  // namespace

void CentringStep::prepare(const char* operation, Contents& contents, int layer,
                           const Segment& segment, const StepTensors& tensors) {
  const int64_t length = contents.tokens.length(layer);
  const int64_t new_length = segment.end + segment.gap;
  Frames& frames = contents.tokens.frames();
  // An earlier step may have failed after it had fixed the frame.
  if (length == 0) frames.reset(layer);
  if (length < kFrameTokens && !frames.is_fixed(layer)) {
    QueryPowers powers = with_queries(contents, layer, segment, tensors);
    if (new_length >= kFrameTokens) {
      fix_frame(operation, contents, layer, segment, tensors, std::move(powers));
    } else if (powers.rows > 0) {
      frames.set_query_powers(layer, std::move(powers), storage_.heap());
    }
  } else if (frames.awaits_queries(layer) && !tensors.k && length >= kFrameTokens &&
             segment.gap == 0 && has_copies(contents.exact[layer], {0, length})) {
    QueryPowers powers = with_queries(contents, layer, segment, tensors);
    if (powers.rows > frames.query_powers(layer).rows)
      fix_frame(operation, contents, layer, segment, tensors, std::move(powers));
  }
  const TokenRange cohort = cohort_to_complete(contents, layer, new_length);
  if (!cohort.empty()) prepare_cohort(operation, contents, layer, cohort);
}

// Gets all the memory that storing the cohort again will need.
void CentringStep::prepare_cohort(const char* operation, Contents& contents, int layer,
                                  TokenRange cohort) {
  const LayerLayout& layout = layout_of(layer);
  const TokenRange written{cohort.begin, std::min(cohort.end, contents.tokens.length(layer))};
  pager_.unshare(operation, contents.tokens, layout.layer_group, written);
  const auto fits = [](const Tensor& rows, const RowLayout& wanted) {
    return rows.data && rows.shape[1] == wanted.heads && rows.shape[2] == wanted.dim;
  };
  if (fits(cohort_rows_.keys, layout.keys) && fits(cohort_rows_.values, layout.values)) return;
  cohort_rows_ = reader(contents, layer).allocate(cohort.size(), kFloat32);
}

// Returns the layer's last cohort if the step fills it up and all its earlier tokens have copies.
// Otherwise, or if it has no earlier tokens, the range is empty.
TokenRange CentringStep::cohort_to_complete(const Contents& contents, int layer,
                                            int64_t new_length) const {
  const int64_t size = storage_.layout().cohort_tokens;
  const int64_t length = contents.tokens.length(layer);
  const int64_t begin = length - length % size;
  if (begin == length || new_length < begin + size || !layout_of(layer).has_exact_copy) return {};
  return has_copies(contents.exact[layer], {begin, length}) ? TokenRange{begin, begin + size}
                                                            : TokenRange{};
}

void CentringStep::complete_cohort(Contents& contents, int layer, int64_t new_length) {
  const TokenRange cohort = cohort_to_complete(contents, layer, new_length);
  if (cohort.empty()) return;
  store_from_copies(contents, layer, cohort);
}

void CentringStep::complete_cohort_late(const char* operation, Contents& contents, int layer,
                                        int64_t old_length) {
  const LayerLayout& layout = layout_of(layer);
  const int64_t size = storage_.layout().cohort_tokens;
  const TokenRange cohort{old_length - old_length % size, old_length - old_length % size + size};
  const PagedTokens& tokens = contents.tokens;
  if (!layout.has_exact_copy || cohort.end > tokens.length(layer)) return;
  // A short window may have freed it by now.
  const int64_t gap = tokens.gap(layout.layer_group);
  if (gap > 0 && cohort.begin < tokens.gap_begin() + gap) return;
  if (!has_copies(contents.exact[layer], cohort)) return;
  prepare_cohort(operation, contents, layer, cohort);
  store_from_copies(contents, layer, cohort);
}

void CentringStep::store_from_copies(const Contents& contents, int layer, TokenRange cohort) {
  std::array<int32_t, kMostCohortTokens> slots;
  for (int64_t i = 0; i < cohort.size(); ++i) {
    slots[i] = contents.exact[layer].slot_of(cohort.begin + i);
  }
  KVCacheManager& manager = storage_.manager();
  const Segment segment = contents.tokens.segment(layer, cohort);
  const LayerPlanes planes = manager.planes(layer);
  const TransferJob job{.keys = planes.keys, .values = planes.values, .segments = {&segment, 1}};
  if (manager.store_from_copies(job, exact_.manager(layer),
                                std::span(slots).first(cohort.size()))) {
    return;
  }
  reader(contents, layer).gather_exact_copies(cohort, cohort_rows_);
  store_centred(contents, layer, cohort, cohort_rows_);
}

void CentringStep::store_centred(const Contents& contents, int layer, TokenRange tokens,
                                 const Codes& rows) {
  KVCacheManager& manager = storage_.manager();
  const Segment segment = contents.tokens.segment(layer, tokens);
  TransferJob job = transfer_job(manager.planes(layer), rows, Holding::kValues, {&segment, 1});
  if (!job.keys.is_centred()) job.k = {};
  if (!job.values.is_centred()) job.v = {};
  manager.store(job);
}

void CentringStep::append_floats(const Tensor& tensor, int64_t batch, TokenRange tokens,
                                 std::vector<float>& floats) const {
  if (tokens.empty()) return;
  // Earlier work on the device may still be computing the tensor.
  if (!is_host(tensor.device)) storage_.manager().synchronize();
  const Tensor rows = clone_host(to_host(tokens_of(tensor, batch, tokens)));
  floats.resize(floats.size() + rows.size());
  host_device().widen(floats.data() + floats.size() - rows.size(), rows.bytes(), rows.dtype,
                      rows.size());
}

// The queries stand for the layer's last tokens. Only those of its first ones count, so the frame
// does not depend on how a prompt is cut into calls.
QueryPowers CentringStep::with_queries(const Contents& contents, int layer, const Segment& segment,
                                       const StepTensors& tensors) const {
  QueryPowers powers = contents.tokens.frames().query_powers(layer);
  if (!tensors.q || !layout_of(layer).keys.is_centred()) return powers;
  const Tensor& q = *tensors.q;
  const int64_t count = tensors.is_packed ? segment.count : q.shape[q.ndim - 3];
  const int64_t first_index = segment.end + segment.gap - count;
  const TokenRange counted{std::max<int64_t>(kFirstTypicalToken - first_index, 0),
                           std::min(kFrameTokens - first_index, count)};
  if (counted.empty()) return powers;
  std::vector<float> queries;
  append_floats(q, segment.batch, {segment.first + counted.begin, segment.first + counted.end},
                queries);
  add_queries(powers, layout_of(layer).keys, static_cast<int>(q.shape[q.ndim - 2]), queries);
  return powers;
}

// The layer's earlier tokens are encoded again, from their copies where they have some.
void CentringStep::fix_frame(const char* operation, Contents& contents, int layer,
                             const Segment& segment, const StepTensors& tensors,
                             QueryPowers powers) {
  const LayerLayout& layout = layout_of(layer);
  PagedTokens& tokens = contents.tokens;
  const int64_t length = tokens.length(layer);
  // With so few tokens, a window can have freed only the first block.
  const TokenRange earlier{std::min(tokens.gap(layout.layer_group), length), length};
  const TokenRange piece{earlier.begin, std::min(length, kPieceTokens)};
  const RowReader source = reader(contents, layer);
  const Codes rows = source.allocate(piece.size(), kFloat32);
  if (!piece.empty()) {
    if (length < kFrameTokens) source.gather(piece, rows, Holding::kValues);
    source.gather_exact_copies(piece, rows);
  }
  const auto first_tokens = [&](const Tensor& stored, const Tensor* added) {
    std::vector<float> floats(earlier.begin * stored.shape[1] * stored.shape[2]);
    append_floats(stored, 0, {0, std::min(length, kFrameTokens) - earlier.begin}, floats);
    if (added)
      append_floats(*added, segment.batch, {segment.first, segment.first + kFrameTokens - length},
                    floats);
    round_as_copies(floats);
    return floats;
  };
  std::vector<uint8_t> frame = calibrate(layout, first_tokens(rows.keys, tensors.k),
                                         first_tokens(rows.values, tensors.v), powers);

  pager_.unshare(operation, tokens, layout.layer_group, earlier);
  Frames before = tokens.frames();
  if (!tensors.q && layout.keys.is_centred() && layout.has_exact_copy) {
    tokens.frames().fix_until_queries(layer, std::move(frame), std::move(powers), storage_.heap());
  } else {
    tokens.frames().fix(layer, std::move(frame), storage_.heap());
  }
  if (earlier.empty() || std::ranges::equal(before[layer], tokens.frames()[layer])) return;
  try {
    encode_again(contents, layer, earlier, rows);
  } catch (...) {
    tokens.frames() = std::move(before);
    throw;
  }
  refresh_anchors(storage_, tokens, layer, earlier, length);
}

// `rows` has the first piece of the tokens, and the others all have copies.
void CentringStep::encode_again(const Contents& contents, int layer, TokenRange tokens,
                                const Codes& rows) {
  for (int64_t begin = 0; begin < tokens.end; begin += kPieceTokens) {
    const TokenRange piece{std::max(begin, tokens.begin),
                           std::min(begin + kPieceTokens, tokens.end)};
    if (begin > 0) reader(contents, layer).gather_exact_copies(piece, rows);
    store_centred(contents, layer, piece, rows);
  }
}

}  // namespace kvx::core
