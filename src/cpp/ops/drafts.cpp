// ops::accept_drafts.
#include <algorithm>

#include "kvx/ops.h"
#include "ops/checks.h"

namespace kvx::ops {
namespace {

// Returns them all as [sequences or blocks, tokens, heads, dim].
std::vector<Tensor> token_major_pools(const OpChecks& checks, std::span<const Tensor> given,
                                      bool head_major) {
  if (given.empty()) fail("accept_drafts: pools is empty. Pass every layer's K and V pools.");
  std::vector<Tensor> pools(given.begin(), given.end());
  for (size_t i = 0; i < pools.size(); ++i) {
    const std::string name = entry_name("pools", i);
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

// Reads and checks indices that are all on the host, and works out which slots they move.
class DraftMoves {
 public:
  DraftMoves(const OpChecks& checks, const DraftJob& job, const std::optional<CallerTable>& table)
      : checks_(checks),
        job_(job),
        table_(table),
        block_size_(job.pools[0].shape[1]),
        offsets_(checks.read_indices("offsets", &job.offsets)),
        indices_(checks.read_indices("indices", &job.indices)),
        lengths_(checks.read_indices("lengths", &job.lengths)),
        rewinds_(checks.read_indices("rewinds", job.options.rewinds)),
        slot_remap_(checks.read_indices("slot_remap", job.options.slot_remap)),
        batch_slots_(checks.read_indices("batch_slots", job.options.batch_slots)) {}

  std::vector<RowMove> list() const {
    std::vector<RowMove> moves;
    for (int64_t request = 0; request + 1 < std::ssize(offsets_); ++request) {
      const int64_t sequence = sequence_of(request);
      const int64_t own_rewind = rewind_of(request);
      const int64_t length = checked_length(sequence);
      const int64_t drafted = checked_drafted(request, own_rewind, length);
      check_offsets(request, drafted);
      const int64_t base = length - drafted;
      const int64_t first = offsets_[request];
      for (int64_t i = first; i < offsets_[request + 1]; ++i) {
        const int64_t draft =
            checks_.checked_index("indices", indices_, i, drafted, "rewound tokens");
        moves.push_back({slot_of(sequence, base + i - first), slot_of(sequence, base + draft)});
      }
    }
    return moves;
  }

 private:
  int64_t sequence_of(int64_t request) const {
    if (!job_.options.slot_remap) return request;
    return checks_.checked_index("slot_remap", slot_remap_, request, job_.sequences, "sequences");
  }

  int64_t rewind_of(int64_t request) const {
    if (!job_.options.rewinds) return 0;
    if (!job_.options.batch_slots) return rewinds_[request];
    return rewinds_[checks_.checked_index("batch_slots", batch_slots_, request,
                                          std::ssize(rewinds_), "rewinds")];
  }

  int64_t checked_length(int64_t sequence) const {
    const int64_t length = lengths_[sequence];
    const int64_t blocks = table_ ? table_->width() : 1;
    const bool fits = length > 0 && block_size_ > 0 && (length - 1) / block_size_ < blocks;
    if (length == 0 || fits) return length;
    fail<std::out_of_range>("accept_drafts: lengths[", sequence, "] is ", length,
                            " but a sequence has room for 0 to ", blocks * block_size_, " tokens.");
  }

  int64_t checked_drafted(int64_t request, int64_t own_rewind, int64_t length) const {
    const int64_t common_rewind = job_.options.rewind;
    if (own_rewind >= 0 && own_rewind <= length - common_rewind) return common_rewind + own_rewind;
    fail("accept_drafts: request ", request, " rewinds by ", common_rewind, " + ", own_rewind,
         " tokens, but each must be 0 or more and its sequence holds ", length, ".");
  }

  void check_offsets(int64_t request, int64_t drafted) const {
    const int64_t begin = offsets_[request];
    const int64_t end = offsets_[request + 1];
    if (begin < 0 || begin > end || end > std::ssize(indices_)) {
      fail("accept_drafts: offsets goes from ", begin, " to ", end, " for request ", request,
           ", but must rise within the ", indices_.size(), " entries of indices.");
    }
    if (end - begin > drafted) {
      fail("accept_drafts: request ", request, " accepts ", end - begin, " tokens but rewinds by ",
           drafted, ". Rewind by the number of draft tokens.");
    }
  }

  // Without a table, each sequence is one block.
  int64_t slot_of(int64_t sequence, int64_t token) const {
    const int64_t block = table_ ? table_->block(sequence, token / block_size_) : sequence;
    return block * block_size_ + token % block_size_;
  }

  const OpChecks& checks_;
  const DraftJob& job_;
  const std::optional<CallerTable>& table_;
  const int64_t block_size_;
  const std::vector<int64_t> offsets_;
  const std::vector<int64_t> indices_;
  const std::vector<int64_t> lengths_;
  const std::vector<int64_t> rewinds_;
  const std::vector<int64_t> slot_remap_;
  const std::vector<int64_t> batch_slots_;
};

}  // namespace

void accept_drafts(std::span<const Tensor> given, const Tensor& offsets, const Tensor& indices,
                   const Tensor& lengths, const DraftOptions& options) {
  Device& device = device_for(given.empty() ? nullptr : &given[0]);
  const OpChecks checks("accept_drafts", device);
  const std::vector<Tensor> pools = token_major_pools(checks, given, options.head_major);
  const int64_t pool_blocks = pools[0].shape[0];
  std::optional<CallerTable> table;
  if (options.block_table) table.emplace(checks, *options.block_table, pool_blocks);
  checks.indices("offsets", offsets);
  const int64_t requests = offsets.size() - 1;
  if (requests < 0) {
    fail("accept_drafts: offsets is empty. It has one entry more than there are requests.");
  }
  checks.indices("indices", indices);
  checks.indices("lengths", lengths);
  if (options.slot_remap) checks.indices("slot_remap", *options.slot_remap, requests, "request");
  if (options.batch_slots) checks.indices("batch_slots", *options.batch_slots, requests, "request");
  if (options.rewinds && options.batch_slots) {
    checks.indices("rewinds", *options.rewinds);
  } else if (options.rewinds) {
    checks.indices("rewinds", *options.rewinds, requests, "request");
  }
  const int64_t sequences = std::min(lengths.size(), table ? table->sequences() : pool_blocks);
  if (!options.slot_remap && requests > sequences) {
    fail("accept_drafts: offsets describes ", requests, " requests, but lengths and ",
         table ? "block_table" : "the pools", " cover only ", sequences, " sequences.");
  }
  if (options.rewind < 0) {
    fail("accept_drafts: rewind is ", options.rewind, " but must be 0 or more.");
  }

  DraftJob job{pools, offsets, indices, lengths, options, sequences};
  if (all_on_host({&offsets, &indices, &lengths, options.rewinds, options.slot_remap,
                   options.batch_slots, options.block_table})) {
    job.moves = DraftMoves(checks, job, table).list();
  }
  device.operations()->accept_drafts(std::move(job));
}

}  // namespace kvx::ops
