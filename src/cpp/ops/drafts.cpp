// accept_drafts.
#include <algorithm>

#include "kvx/ops.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

// All as [sequences or blocks, tokens, heads, dim].
std::vector<Tensor> token_major_pools(const OpChecks& checks, std::span<const Tensor> given,
                                      bool head_major) {
  if (given.empty()) fail("accept_drafts: pools is empty. Pass every layer's K and V pools.");
  std::vector<Tensor> pools(given.begin(), given.end());
  for (size_t i = 0; i < pools.size(); ++i) {
    const std::string name = "pools[" + std::to_string(i) + "]";
    checks.axes(name.c_str(), pools[i], 4,
                head_major ? "(sequences or blocks, heads, tokens, dim)"
                           : "(sequences or blocks, tokens, heads, dim)");
    checks.pool(name.c_str(), pools[i]);
    if (head_major) pools[i].swap_axes(1, 2);
    if (pools[i].shape[0] != pools[0].shape[0] || pools[i].shape[1] != pools[0].shape[1]) {
      fail("accept_drafts: ", name, " has shape ", shape_text(given[i]), " but pools[0] has ",
           shape_text(given[0]), ". They may differ only in heads, dim and type.");
    }
  }
  return pools;
}

// Checks indices that are on the host.
std::vector<RowMove> list_moves(const OpChecks& checks, const DraftJob& job,
                                const std::optional<CallerTable>& table) {
  const DraftOptions& options = job.options;
  const auto starts = checks.list("offsets", &job.offsets),
             chosen = checks.list("indices", &job.indices);
  const auto held = checks.list("lengths", &job.lengths),
             rewinds = checks.list("rewinds", options.rewinds);
  const auto remap = checks.list("slot_remap", options.slot_remap);
  const auto batch_slots = checks.list("batch_slots", options.batch_slots);
  const int64_t requests = std::ssize(starts) - 1, sequences = job.sequences,
                inner = job.pools[0].shape[1];
  std::vector<RowMove> moves;
  for (int64_t i = 0; i < requests; ++i) {
    const int64_t row =
        options.slot_remap ? checks.index("slot_remap", i, remap[i], sequences, "sequences") : i;
    int64_t own = 0;
    if (options.rewinds) {
      own = rewinds[options.batch_slots ? checks.index("batch_slots", i, batch_slots[i],
                                                       std::ssize(rewinds), "rewinds")
                                        : i];
    }
    const int64_t length = held[row], width = table ? table->width() : 1;
    if (length < 0 || (length > 0 && (inner == 0 || (length - 1) / inner >= width))) {
      fail<std::out_of_range>("accept_drafts: lengths[", row, "] is ", length,
                              " but a sequence has room for 0 to ", width * inner, " tokens.");
    }
    if (own < 0 || own > length - options.rewind) {
      fail("accept_drafts: request ", i, " rewinds by ", options.rewind, " + ", own,
           " tokens, but each must be 0 or more and its sequence holds ", length, ".");
    }
    const int64_t drafted = options.rewind + own, base = length - drafted;
    if (starts[i] < 0 || starts[i] > starts[i + 1] || starts[i + 1] > std::ssize(chosen)) {
      fail("accept_drafts: offsets goes from ", starts[i], " to ", starts[i + 1], " for request ",
           i, ", but must rise within the ", chosen.size(), " entries of indices.");
    }
    if (starts[i + 1] - starts[i] > drafted) {
      fail("accept_drafts: request ", i, " accepts ", starts[i + 1] - starts[i],
           " tokens but rewinds by ", drafted, ". Rewind by the number of draft tokens.");
    }
    const auto slot = [&](int64_t token) {
      return table ? table->block(row, token / inner) * inner + token % inner : row * inner + token;
    };
    for (int64_t j = starts[i]; j < starts[i + 1]; ++j) {
      const int64_t draft = checks.index("indices", j, chosen[j], drafted, "rewound tokens");
      moves.push_back({slot(base + j - starts[i]), slot(base + draft)});
    }
  }
  return moves;
}

}  // namespace

void accept_drafts(std::span<const Tensor> given, const Tensor& offsets, const Tensor& indices,
                   const Tensor& lengths, const DraftOptions& options) {
  const OpChecks checks("accept_drafts", device_for(given.empty() ? nullptr : &given[0]));
  const std::vector<Tensor> pools = token_major_pools(checks, given, options.head_major);
  const int64_t outer = pools[0].shape[0];
  std::optional<CallerTable> table;
  if (options.block_table) table.emplace(checks, *options.block_table, outer);
  checks.indices("offsets", offsets);
  const int64_t requests = offsets.size() - 1;
  if (requests < 0) {
    fail("accept_drafts: offsets is empty. It has one entry more than there are requests.");
  }
  checks.indices("indices", indices);
  checks.indices("lengths", lengths);
  const auto check_optional = [&](const char* name, const Tensor* tensor, bool per_request) {
    if (tensor) checks.indices(name, *tensor, per_request ? requests : -1, "request");
  };
  check_optional("slot_remap", options.slot_remap, true);
  check_optional("batch_slots", options.batch_slots, true);
  check_optional("rewinds", options.rewinds, !options.batch_slots);
  const int64_t sequences = std::min(lengths.size(), table ? table->sequences() : outer);
  if (!options.slot_remap && requests > sequences) {
    fail("accept_drafts: offsets describes ", requests, " requests, but lengths and ",
         table ? "block_table" : "the pools", " cover only ", sequences, " sequences.");
  }
  if (options.rewind < 0)
    fail("accept_drafts: rewind is ", options.rewind, " but must be 0 or more.");

  DraftJob job{pools, offsets, indices, lengths, options, sequences};
  if (all_on_host({&offsets, &indices, &lengths, options.rewinds, options.slot_remap,
                   options.batch_slots, options.block_table})) {
    job.moves = list_moves(checks, job, table);
  }
  checks.operations.accept_drafts(std::move(job));
}

}  // namespace kvx::ops
