#include "cpu/sketched_attention.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"

namespace kvx::cpu {
namespace {

// Estimates that are too high raise the bar for all other tokens. If the stored keys show that it
// was this many times too high, the step picks again.
constexpr float kToleratedExcess = 4;
// The kernels take a share under this for 0.
constexpr float kLeastShare = 1e-30f;
// Masks mark padding with -inf, the lowest float or -10,000. No bias is as low as this.
constexpr float kPaddingTerm = -1000;

// The rows of one query, wherever the segment says that it is.
TensorRows rows_of_heads(float* data, int dim) {
  return {.data = data,
          .dtype = kFloat32,
          .head_stride = dim * int64_t{sizeof(float)},
          .dim_stride = sizeof(float)};
}

// The same rows, with a block for each slot.
StoredRows as_single_slots(StoredRows rows) {
  rows.is_scattered = true;
  rows.block_size = 1;
  rows.block_stride = rows.slot_stride;
  rows.scale_block_stride = rows.scale_slot_stride;
  return rows;
}

// How many single tokens take about as long to read as so many in a row.
int64_t picks_as_dear_as(int64_t tokens, const AttendJob& job, const HostLayer& layer) {
  constexpr int64_t kRowCost = 4;
  // A centred row lies in half of its cohort's cache lines. But a disk reads pages anyway, and a
  // few cohorts are soon read.
  constexpr int64_t kCentredRowCost = 24;
  constexpr int64_t kFewPicks = 256;
  const bool is_centred = job.keys.is_centred() || job.values.is_centred();
  if (!is_centred || layer.is_spilled()) return tokens / kRowCost;
  return std::min(tokens / kRowCost, std::max(tokens / kCentredRowCost, kFewPicks));
}

// Returns the first token past the left padding, which is where a model's attention sinks are.
int64_t first_unpadded(const SketchJob& job) {
  const AttendJob& attention = job.attention;
  if (!attention.mask.data) return 0;
  const TileVisibility visibility(attention, job.segment);
  if (visibility.mask_column(0) < 0) return 0;
  const auto is_padding = [&](int64_t token) {
    const TensorRows& mask = attention.mask;
    for (int head = 0; head < (mask.head_stride ? attention.query_heads : 1); ++head) {
      const std::byte* const row = mask.at(job.segment.batch, visibility.mask_row(0), head);
      const std::byte* const term = row + visibility.mask_column(token) * mask.dim_stride;
      if (!(load_number(term, mask.dtype) < kPaddingTerm)) return false;
    }
    return true;
  };
  // The search takes a strip at a time, so it may pass over a short gap in the padding. The tokens
  // there can still be picked.
  int64_t token = 0;
  while (token + kStripTokens < job.segment.end && is_padding(token + kStripTokens - 1))
    token += kStripTokens;
  while (token + 1 < job.segment.end && is_padding(token)) ++token;
  return is_padding(0) ? token : 0;
}

}  // namespace

void SketchedAttention::run(const SketchJob& job, HostLayer& layer) {
  find_ends(job);
  if (length_ <= end_tokens_) {
    for (SketchedHead& head : job.heads) head.is_dense = true;
    return;
  }
  attend_to_ends(job, layer);
  const int64_t most_heads = TokenPicker::most_heads(job);
  for (int head = 0; head < std::ssize(job.heads);) {
    wave_.clear();
    for (; head < std::ssize(job.heads) && std::ssize(wave_) < most_heads; ++head) {
      if (!job.heads[head].is_dense) wave_.push_back(head);
    }
    if (wave_.empty() || is_requested(kernel_interruption())) return;
    run_wave(job, layer);
  }
}

void SketchedAttention::find_ends(const SketchJob& job) {
  const int64_t block_size = job.attention.keys.block_size;
  const int64_t end = job.segment.end;
  const int64_t first_local = end / block_size - ceil_div(job.rule.local_tokens, block_size);
  const int64_t start = first_unpadded(job);
  const int64_t first_init = std::min(start / block_size, first_local);
  const int64_t init_end =
      job.rule.init_tokens > 0 ? ceil_div(start + job.rule.init_tokens, block_size) : first_init;
  candidates_ = {Range{0, first_init}, Range{std::min(init_end, first_local), first_local}};
  length_ = end - start;

  end_entries_.clear();
  end_blocks_.clear();
  const auto add_blocks = [&](int64_t begin, int64_t stop) {
    for (int64_t entry = begin; entry < stop; ++entry) {
      end_entries_.push_back(static_cast<int32_t>(entry));
      end_blocks_.push_back(job.segment.blocks[entry]);
    }
  };
  // The unfinished block comes and goes.
  const int64_t most_blocks =
      ceil_div(job.rule.init_tokens, block_size) + end / block_size - first_local + 2;
  end_entries_.reserve(most_blocks);
  end_blocks_.reserve(most_blocks);
  add_blocks(first_init, candidates_[1].begin);
  add_blocks(first_local, ceil_div(end, block_size));
  end_tokens_ = std::ssize(end_blocks_) * block_size - (round_up(end, block_size) - end);
}

void SketchedAttention::attend_to_ends(const SketchJob& job, HostLayer& layer) {
  AttendJob attention = job.attention;
  const int64_t heads = attention.query_heads;
  const int dim = attention.values.dim;
  results_.reserve(heads * (2 * dim + 3));
  ends_ = {results_.data(), results_.data() + heads * dim};
  ends_and_tail_ = {ends_.lse + heads, ends_.lse + heads + heads * dim};
  lse_ = attention.lse.data ? attention.lse : rows_of_heads(ends_and_tail_.lse + heads, 1);

  Segment segment = job.segment;
  segment.blocks = end_blocks_.data();
  segment.chosen = end_entries_.data();
  segment.end = end_tokens_;
  segment.gap = job.segment.end - end_tokens_;
  attention.segments = {&segment, 1};
  attention.out = rows_of_heads(ends_.out, dim);
  attention.lse = rows_of_heads(ends_.lse, 1);
  layer.prefetch_spilled(attention);
  pass_.prepare(*kernels_, attention);
  pass_.run(*kernels_, attention);
}

void SketchedAttention::run_wave(const SketchJob& job, HostLayer& layer) {
  const auto bar = static_cast<float>(job.rule.threshold / length_);
  picker_.estimate(job, wave_, candidates_, ends_.lse);
  picker_.pick(bar);
  attend_to_picks(job, layer);
  if (is_requested(kernel_interruption()) || !lower_normalizers(job, bar)) return;
  picker_.pick(bar);
  attend_to_picks(job, layer);
}

void SketchedAttention::attend_to_picks(const SketchJob& job, HostLayer& layer) {
  const int64_t most_picks = picks_as_dear_as(length_ - end_tokens_, job.attention, layer);
  bool has_terms = false;
  for (int place = 0; place < std::ssize(wave_); ++place) {
    SketchedHead& head = job.heads[wave_[place]];
    const int64_t picks = picker_.count_picks(place);
    head = {.is_dense = picks > most_picks, .tokens_read = end_tokens_ + picks};
    if (head.is_dense) continue;
    has_terms |= picker_.has_terms(place);
    merge_tail(place, job.attention.values.dim);
  }
  list_picks(job, has_terms);
  for (const Segment& picks : segments_) layer.prefetch_spilled_picks(picks, job.segment);

  AttendJob attention = job.attention;
  attention.keys = as_single_slots(attention.keys);
  attention.values = as_single_slots(attention.values);
  attention.segments = segments_;
  attention.sink_logits = {};  // The ends have counted them.
  attention.prior_out = rows_of_heads(ends_and_tail_.out, attention.values.dim);
  attention.prior_lse = rows_of_heads(ends_and_tail_.lse, 1);
  attention.lse = lse_;
  if (!has_terms) {
    attention.rule = {.scale = attention.rule.scale, .softcap = attention.rule.softcap};
    attention.mask = {};
  }
  pass_.prepare(*kernels_, attention);
  pass_.run(*kernels_, attention);
}

// Makes a segment for each head that is not dense. Only the rule's terms need the picks' indices.
void SketchedAttention::list_picks(const SketchJob& job, bool has_terms) {
  int64_t room = 0;
  for (const int head : wave_) {
    if (!job.heads[head].is_dense) room += job.heads[head].tokens_read;
  }
  // Room for an eighth of the tokens saves most steps from allocating.
  room = std::max(room, std::ssize(wave_) * job.segment.end / 8);
  lists_.reserve_for_growth(has_terms ? 2 * room : room);
  auto* next = reinterpret_cast<int32_t*>(lists_.data());

  const int rows = job.attention.heads_per_kv_head();
  segments_.clear();
  segments_.reserve(wave_.size());
  lists_of_heads_.assign(wave_.size(), {});
  for (int place = 0; place < std::ssize(wave_); ++place) {
    if (job.heads[wave_[place]].is_dense) continue;
    const int64_t picks = picker_.count_picks(place);
    TokenPicker::Lists& lists = lists_of_heads_[place];
    lists = {.slots = next, .indices = has_terms ? next + picks : nullptr};
    next += has_terms ? 2 * picks : picks;

    Segment& segment = segments_.emplace_back(job.segment);
    segment.blocks = lists.slots;
    segment.chosen = lists.indices;
    segment.end = picks;
    segment.gap_begin = 0;
    segment.gap = job.segment.end - picks;
    segment.first_query_head = wave_[place] * rows;
    segment.query_heads = rows;
  }
  picker_.list_picks(lists_of_heads_);
}

void SketchedAttention::merge_tail(int place, int dim) const {
  const Estimates& estimates = picker_.estimates(place);
  for (int row = 0; row < estimates.rows; ++row) {
    const int64_t head = estimates.head * estimates.rows + row;
    float* const out = ends_and_tail_.out + head * dim;
    const float* const ends_out = ends_.out + head * dim;
    const float tail_weight = picker_.read_tail(place, row, out);
    if (tail_weight == 0) {
      std::copy_n(ends_out, dim, out);
      ends_and_tail_.lse[head] = ends_.lse[head];
      continue;
    }
    const float ends_weight = std::exp(ends_.lse[head] - estimates.normalizers[row]);
    const float total = ends_weight + tail_weight;
    for (int i = 0; i < dim; ++i) out[i] = (out[i] + ends_out[i] * ends_weight) / total;
    ends_and_tail_.lse[head] = estimates.normalizers[row] + std::log(total);
  }
}

// Gives each row whose bar was too high the log-sum-exp of its result as its normalizer. Returns
// whether there was any.
bool SketchedAttention::lower_normalizers(const SketchJob& job, float bar) const {
  bool has_lowered = false;
  for (int place = 0; place < std::ssize(wave_); ++place) {
    if (job.heads[wave_[place]].is_dense) continue;
    const Estimates& estimates = picker_.estimates(place);
    const float tolerated =
        std::log(kToleratedExcess * bar / std::max(picker_.bar(place), kLeastShare));
    for (int row = 0; row < estimates.rows; ++row) {
      const int head = estimates.head * estimates.rows + row;
      const float lse = load_unaligned<float>(lse_.at(job.segment.batch, job.segment.first, head));
      if (!std::isfinite(lse) || estimates.normalizers[row] - lse <= tolerated) continue;
      estimates.normalizers[row] = lse;
      has_lowered = true;
    }
  }
  return has_lowered;
}

}  // namespace kvx::cpu
