#include "hosts/onnxruntime/attend.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "hosts/onnxruntime/copy.h"
#include "hosts/onnxruntime/tensors.h"
#include "hosts/precision.h"
#include "kvx/ops.h"

namespace kvx::ort {
namespace {

// One call of paged_attention: the same queries of some consecutive sequences.
struct Run {
  int64_t first_sequence;
  int64_t first_query;
  int64_t queries;
  int64_t first_column;
  bool causal;  // If so, the queries are the last tokens. If not, they see all tokens.
  std::vector<int64_t> lengths;
};

// Narrows an axis of the mask, unless it is broadcast.
Tensor narrow_mask(const Tensor& mask, int axis, int64_t first, int64_t count) {
  return mask.shape[axis] == 1 ? mask : narrow(mask, axis, first, count);
}

// Gathers queries into as few runs as it can, as each run ends with the threads waiting for each
// other. It clears the outputs that no run writes.
class Runner {
 public:
  Runner(const Call& call, const Operands& operands, const ScoreRule& rule)
      : call_(call), operands_(operands), rule_(rule) {}

  void add_sequence(int64_t sequence, const Extent& extent) {
    const int64_t all_queries = operands_.q.shape[kTokens];
    if (extent.tokens == 0) return clear(sequence, 0, all_queries);
    clear(sequence, extent.queries, all_queries);
    const auto add_queries = [&](int64_t first, int64_t end, int64_t tokens, bool causal) {
      add({.first_sequence = sequence,
           .first_query = first,
           .queries = end - first,
           .first_column = extent.first_column,
           .causal = causal,
           .lengths = {tokens}});
    };
    if (!rule_.causal) return add_queries(0, extent.queries, extent.tokens, false);

    // The queries stand before the first token, among the tokens, or beyond the last.
    const auto query_at = [&](int64_t token) {
      return std::clamp<int64_t>(token - extent.offset, 0, extent.queries);
    };
    const int64_t first_among = query_at(0);
    const int64_t first_beyond = query_at(extent.tokens);
    clear(sequence, 0, first_among);
    add_queries(first_among, first_beyond, extent.offset + first_beyond, true);
    add_queries(first_beyond, extent.queries, extent.tokens, false);
  }

  void launch_all() {
    for (Run& run : runs_) launch(run);
  }

 private:
  void clear(int64_t sequence, int64_t first_query, int64_t end_query) const {
    if (first_query == end_query) return;
    clear_rows(call_, tokens_of(operands_.out, sequence, first_query, end_query - first_query));
  }

  void add(Run run) {
    if (run.queries == 0) return;
    if (!runs_.empty() && continues(runs_.back(), run)) {
      runs_.back().lengths.push_back(run.lengths[0]);
    } else {
      runs_.push_back(std::move(run));
    }
  }

  bool continues(const Run& run, const Run& next) const {
    // kvx aligns a mask with each sequence's last token, so one mask serves only equal lengths.
    const bool shares_columns =
        run.first_column == next.first_column && run.lengths[0] == next.lengths[0];
    return next.first_sequence == run.first_sequence + std::ssize(run.lengths) &&
           next.first_query == run.first_query && next.queries == run.queries &&
           next.causal == run.causal && (!operands_.mask || shares_columns);
  }

  void launch(Run& run) const {
    const int64_t sequences = std::ssize(run.lengths);
    const auto part_of = [&](const Tensor& rows, int64_t first, int64_t count) {
      return narrow(narrow(rows, kBatch, run.first_sequence, sequences), kTokens, first, count);
    };
    const int64_t longest = std::ranges::max(run.lengths);
    const Tensor q = part_of(operands_.q, run.first_query, run.queries);
    const Tensor k = part_of(operands_.k, 0, longest);
    const Tensor v = part_of(operands_.v, 0, longest);
    const Tensor out = part_of(operands_.out, run.first_query, run.queries);

    AttendOptions options{
        .causal = run.causal, .scale = rule_.scale, .softcap = rule_.softcap, .out = &out};
    if (operands_.sink_logits) options.sink_logits = &*operands_.sink_logits;
    Tensor mask;
    if (operands_.mask) {
      mask = narrow_mask(*operands_.mask, 0, run.first_sequence, sequences);
      mask = narrow_mask(mask, 2, run.first_query, run.queries);
      mask = narrow(mask, 3, run.first_column, longest);
      options.mask = &mask;
    }
    ops::PoolOptions pools{.precision = hosts::chosen_precision()};
    if (run.causal && rule_.window && *rule_.window < longest) pools.window = rule_.window;

    std::vector<int32_t> blocks(sequences);
    std::iota(blocks.begin(), blocks.end(), 0);
    const Tensor block_table(blocks.data(), kInt32, {sequences, 1});
    const Tensor lengths(run.lengths.data(), kInt64, {sequences});
    ops::paged_attention(q, k, v, block_table, lengths, options, pools);
  }

  const Call& call_;
  const Operands& operands_;
  const ScoreRule& rule_;
  std::vector<Run> runs_;
};

}  // namespace

void attend(const Call& call, const Operands& operands, const ScoreRule& rule,
            std::span<const Extent> extents) {
  Runner runner(call, operands, rule);
  for (int64_t sequence = 0; sequence < std::ssize(extents); ++sequence) {
    runner.add_sequence(sequence, extents[sequence]);
  }
  runner.launch_all();
}

}  // namespace kvx::ort
