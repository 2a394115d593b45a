#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/jobs.h"
#include "backend/layout.h"
#include "kvx/cache.h"

namespace kvx {

struct LayerPlanes {
  StoredRows keys, values;
  Summaries summaries = {};
};

// A step in which each of some sequences gains the same number of tokens.
struct PlanShape {
  int64_t sequences, queries;
  int query_heads;
  std::vector<int64_t> blocks = {};  // the most entries of a table, for each group of layers
};

// A device's part of a kvx::Plan.
class DevicePlan {
 public:
  virtual ~DevicePlan() = default;
  virtual int64_t workspace_bytes() const = 0;
  // Null for a workspace of its own. The calls below need this one.
  virtual void bind(const Tensor* workspace) = 0;
  // Whether the planes are where they were when it was made.
  virtual bool is_current() const = 0;
  virtual void update(int group, std::span<const Segment> segments) = 0;
  // It goes by the latest update, not by the jobs' segments. Unless it is being captured, it
  // refuses if that update is no longer `in_step` with the sequences.
  virtual void run(int layer, const TransferJob* store, const AttendJob& job, bool in_step) = 0;
};

// The one interface that a device implements. It owns the planes and runs the kernels. It knows
// slots and block tables but no sequences, trusts its arguments, and is called by one thread at a
// time: checks, bookkeeping and locking are written once, above it.
class KVCacheManager {
 public:
  virtual ~KVCacheManager() = default;

  virtual DLDevice device() const = 0;
  // The most that all planes together could ever hold.
  virtual int64_t memory_size() const = 0;
  // The most that they could hold without swapping, or passing a container's limit.
  virtual int64_t fast_memory_size() const = 0;
  // Whether the kernels can serve such a layer. If not, `reason` says why.
  virtual bool supports(const LayerLayout& layer, std::string& reason) const = 0;
  // How many blocks to add at least, when planes of this many must grow.
  virtual int64_t spare_blocks(int64_t blocks) const = 0;
  // Throws if the device would refuse work now. It comes before edits, which cannot be undone.
  virtual void check_ready() {}

  // Takes the host's own queue, before any other call. False for a device that has no such.
  virtual bool use_queue(void*) { return false; }
  // Sets the geometry, which outlives the manager, and drops all planes.
  virtual void resize(const Layout& layout) = 0;
  // Gives a layer its first planes. Throws CacheFullError if there is no room.
  virtual void alloc(int layer, int64_t slots) = 0;
  // Grows a layer's planes to at least `slots`, keeping the first `live_slots`, also if it throws.
  // An exported plane stays where it is.
  virtual void realloc(int layer, int64_t slots, int64_t live_slots) = 0;
  // Moves a layer's planes to files in `folder`, where they stay and grow until `clear`. A second
  // call moves its summaries. With no folder, a GPU's planes go to the host's memory. Errors of the
  // disk, here and in growth, are std::system_error.
  virtual void spill(int layer, const std::string& folder, int64_t live_slots) = 0;
  // Hints that these slots are about to be written, and that they hold nothing any more.
  virtual void populate(std::span<const int> layers, int64_t first_slot,
                        int64_t slots) noexcept = 0;
  virtual void discard(int layer, int64_t first_slot, int64_t slots) noexcept = 0;
  // Drops what the kernels keep between calls.
  virtual void release_workspace() noexcept = 0;
  // Drops all planes. Exported ones live on with their last owner.
  virtual void clear() noexcept = 0;

  // A layer's planes for the kernels, valid until they grow.
  virtual LayerPlanes planes(int layer) = 0;
  // Their first `slots` slots, as tensors that own them.
  virtual Buffers buffers(int layer, int64_t slots) = 0;
  // Fresh memory for a result with the shape, dtype and device of `like`. Any thread may call this.
  virtual Tensor allocate(const Tensor& like) = 0;

  // The kernels take tensors on the device or on the host, and may run after they return.
  virtual void store(const TransferJob& job) = 0;
  virtual void gather(const TransferJob& job) = 0;
  // Copies codes, scales, importance and the anchors of whole blocks in each of the layers, one
  // move after the other. No move reads a slot that an earlier one wrote, and one that overlaps
  // itself goes to lower slots.
  virtual void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept = 0;
  // Gets the workspace that the job needs. It reads no block table.
  virtual void prepare(const AttendJob& job) = 0;
  // Runs the job that was prepared last.
  virtual void attend(const AttendJob& job) = 0;
  // Makes the anchors of full blocks.
  virtual void summarize(int layer, std::span<const int32_t> blocks) = 0;
  // The picks are there when it returns.
  virtual void select(const SelectJob& job) = 0;
  virtual void add_importance(const ImportanceJob& job) = 0;
  // This one is for planes that the host can address.
  virtual void zero_importance(int layer, int64_t first_slot, int64_t slots) {
    const LayerPlanes own = planes(layer);
    std::fill_n(own.summaries.importance + first_slot * own.keys.heads, slots * own.keys.heads,
                0.0f);
  }
  // Hints which blocks of a layer the job reads, in case they are on the disk.
  virtual void prefetch_spilled(int layer, const AttendJob& job) noexcept = 0;
  // Waits until the host can read what all earlier kernels wrote.
  virtual void synchronize() = 0;
  // Makes their results fit to hand to the caller.
  virtual void deliver() { synchronize(); }

  // Null, with a `reason`, where there can be none.
  virtual std::unique_ptr<DevicePlan> plan(const PlanShape&, std::string& reason) {
    reason = "plans are for CUDA graphs, and the cache is on another device. Call attend instead.";
    return nullptr;
  }
};

}  // namespace kvx
