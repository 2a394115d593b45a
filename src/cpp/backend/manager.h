// The part of a device's contract that serves one cache.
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

// One layer's planes, as kernels see them.
struct LayerPlanes {
  StoredRows keys;
  StoredRows values;
  Summaries summaries = {};
};

class KVCacheManager;

// A step in which each of some sequences gains the same number of tokens.
struct PlanShape {
  int64_t sequences;
  int64_t queries;
  int query_heads;
  std::vector<int64_t> blocks = {};  // the most entries of a table, for each layer group
  // For each layer, the manager whose only layer has its exact copies, or null.
  std::vector<KVCacheManager*> owners_of_copies = {};
  int64_t copies = 0;  // the most that a sequence has in one layer
};

// A device's part of a kvx::Plan.
class DevicePlan {
 public:
  virtual ~DevicePlan() = default;

  virtual int64_t workspace_bytes() const = 0;
  // Takes the caller's workspace, or for null allocates one. The calls below come after this one.
  virtual void bind(const Tensor* workspace) = 0;
  // Whether the planes are still where they were when the plan was made.
  virtual bool is_current() const = 0;

  // These three describe the next step, in this order. The first is for each layer group.
  virtual void set_tables(int layer_group, std::span<const Segment> segments) = 0;
  // This is for each layer with exact copies or frames, which its segments name. The frames are
  // those of the step before, unless it `has_new_frames`.
  virtual void set_layer(int layer, std::span<const Segment> segments,
                         std::span<const Segment> of_copies, bool has_new_frames) = 0;
  virtual void send() = 0;

  // Reads lengths and tables from the last send(), so a captured graph can be replayed. Outside a
  // capture, it throws unless those still describe the sequences, as `is_in_step` says.
  virtual void run(int layer, const TransferJob* store, const AttendJob& job, bool is_in_step) = 0;
};

// Owns one cache's planes on a device, and runs its kernels. It knows slots and block tables but no
// sequences, trusts its arguments, and is called by one thread at a time: checks, bookkeeping and
// locking are written once, above it.
class KVCacheManager {
 public:
  virtual ~KVCacheManager() = default;

  // ---- Limits ----

  // The most bytes that all planes together could ever hold.
  virtual int64_t memory_size() const = 0;
  // The most that they could hold without swapping, or passing a container's limit.
  virtual int64_t fast_memory_size() const { return memory_size(); }
  // Whether the kernels can serve such a layer. If not, `reason` says why.
  virtual bool supports(const LayerLayout& /*layer*/, std::string& /*reason*/) const {
    return true;
  }
  // Whether it can make sketches, and has attend_by_sketches.
  virtual bool supports_sketches() const { return false; }
  // How many blocks to add at least, when planes of this many must grow.
  virtual int64_t spare_blocks(int64_t blocks) const = 0;
  // Whether free blocks take memory for as long as the planes have room for them.
  virtual bool pays_for_free_blocks() const { return false; }
  // Throws if the device would refuse work now. Edits ask first, as they cannot be undone.
  virtual void check_ready() {}

  // ---- Planes ----

  // Takes the host program's own command queue, before any other call. Returns false on a device
  // that has no such queues.
  virtual bool use_queue(void*) { return false; }
  // Says, before any other call, that this manager has the exact copies of the tokens of `main`,
  // which outlives it. Their kernels must then run in the order of their calls.
  virtual void join(KVCacheManager& /*main*/) {}
  // Sets the geometry, which outlives the manager, and drops all planes.
  virtual void resize(const Layout& layout) = 0;
  // Gives a layer its first planes. Throws CacheFullError if there is no room.
  virtual void alloc(int layer, int64_t slots) { realloc(layer, slots, 0); }
  // Grows a layer's planes to at least `slots`, and may shrink them to that. The first `live_slots`
  // keep their contents, also if it throws, and an exported plane stays where it is.
  virtual void realloc(int layer, int64_t slots, int64_t live_slots) = 0;
  // Moves a layer's planes to files in `folder`, where they stay and grow until `clear`. A second
  // call moves its summaries. With no folder, a GPU's planes go to the host's memory. Errors of the
  // disk, here and in growth, are std::system_error.
  virtual void spill(int layer, const std::string& folder, int64_t live_slots) = 0;
  // Hints that a layer's planes are about to be exported, and may come to have so many slots. They
  // may move, but only if they have never been exported.
  virtual void reserve_addresses(int /*layer*/, int64_t /*slots*/,
                                 int64_t /*live_slots*/) noexcept {}
  // Hints that these slots are about to be written.
  virtual void populate(std::span<const int> /*layers*/, int64_t /*first_slot*/,
                        int64_t /*slots*/) noexcept {}
  // Hints that these slots hold nothing any more, so that their memory can be given back.
  virtual void discard(int layer, int64_t first_slot, int64_t slots) noexcept = 0;
  // The size of the pages in which `discard` gives memory back, or 0 if planes in use keep theirs.
  virtual int64_t page_bytes() const { return 0; }
  // Counts the memory that the kernels keep between calls, if the cache has it to itself.
  virtual int64_t workspace_bytes() const { return 0; }
  // Drops the memory that the kernels keep between calls.
  virtual void release_workspace() noexcept = 0;
  // Drops all planes. Exported ones live on with their last owner.
  virtual void clear() noexcept = 0;

  // Describes a layer's planes for the kernels. The result is valid until they grow or spill.
  virtual LayerPlanes planes(int layer) = 0;
  // Exports their first `slots` slots, as tensors that keep them alive.
  virtual Buffers buffers(int layer, int64_t slots) = 0;
  // On a device with buffer handles, adds each that its kernels may use, as a tensor of bytes.
  virtual void list_buffers(std::vector<Tensor>&) {}

  // ---- Kernels take tensors on the device or the host, and may run after they return. ----

  virtual void store(const TransferJob& job) = 0;
  // Also stores the tokens' exact copies, whose planes `owner` has. That is a manager of the same
  // device. A GPU does both in one launch.
  virtual void store_with_copies(const TransferJob& job, KVCacheManager& owner,
                                 const TransferJob& of_copies) {
    store(job);
    owner.store(of_copies);
  }
  // Stores the centred rows of the job's one segment again, from the copies that `owner` has in
  // these slots. The job has no tensors. Returns false, having done nothing, if the device cannot.
  virtual bool store_from_copies(const TransferJob& /*job*/, KVCacheManager& /*owner*/,
                                 std::span<const int32_t> /*slots*/) {
    return false;
  }
  virtual void gather(const TransferJob& job) = 0;
  // Copies codes, scales, importance and the anchors of whole blocks in each of the layers, one
  // move after the other. No move reads a slot that an earlier one wrote, and one that overlaps
  // itself goes to lower slots. Centred rows are left to move_centred.
  virtual void move(std::span<const int> layers, std::span<const SlotMove> moves) noexcept = 0;
  // Makes such moves in a layer's centred planes. A row that leaves its centre behind is encoded
  // again as a loose one. Only that needs the frame: see Cohorts::keeps_centre.
  virtual void move_centred(int layer, std::span<const SlotMove> moves, Frame frame) noexcept = 0;
  // Compiles the kernels that a layer's steps of this kind will need, on a device that does so at
  // first use. The job has no tensors or tables, and `copies` is null for a layer without any.
  virtual void compile(const AttendJob& /*job*/, const LayerPlanes* /*copies*/) {}
  // Gets the workspace that the job needs, so that `attend` need not. It reads no block table.
  virtual void prepare(const AttendJob&) {}
  // Hints which of a layer's blocks the job reads, in case they are on the disk.
  virtual void prefetch_spilled(int /*layer*/, const AttendJob&) noexcept {}
  // Runs the job that was prepared last.
  virtual void attend(const AttendJob& job) = 0;
  // Runs a job together with the one over its exact copies, which has the same queries, and merges
  // the two. It needs no `prepare`. Returns false, having done nothing, if the device cannot.
  virtual bool attend_with_copies(const AttendJob& /*job*/, KVCacheManager& /*owner*/,
                                  const AttendJob& /*over_copies*/) {
    return false;
  }
  // These two run in order with the attention of a shifted layer.
  virtual void turn(const TurnJob& job) = 0;
  virtual void merge(const MergeJob& job) = 0;
  virtual void summarize(const SummarizeJob& job) = 0;
  // The job's picks are on the host when this returns.
  virtual void select(const SelectJob& job) = 0;
  // It needs no `prepare`.
  virtual void attend_by_sketches(int /*layer*/, const SketchJob&) {}
  virtual void add_importance(const ImportanceJob& job) = 0;
  // The default suits planes that the host can address.
  virtual void zero_importance(int layer, int64_t first_slot, int64_t slots) {
    const LayerPlanes layer_planes = planes(layer);
    const int heads = layer_planes.keys.heads;
    std::fill_n(layer_planes.summaries.importance + first_slot * heads, slots * heads, 0.0f);
  }

  // ---- Ordering ----

  // Waits until the host can read what all earlier kernels wrote to the planes.
  virtual void synchronize() = 0;
  // Makes the results of earlier kernels fit to hand to the caller. This is the only call in a
  // dense step that may have to wait, and a device whose caller orders the work need not.
  virtual void deliver() { synchronize(); }
  // Whether another thread is about to commit work of this cache's, which any further work must
  // follow. That thread may need the cache's lock first.
  virtual bool is_claimed_by_another_thread() { return false; }
  // Whether a failure of the device has cost stored tokens, so that all calls fail until `clear`.
  virtual bool has_lost_tokens() { return false; }
  // Returns null, with a `reason`, where there can be no such plan.
  virtual std::unique_ptr<DevicePlan> plan(const PlanShape&, std::string& reason) {
    reason = "plans are for CUDA graphs, and the cache is on another device. Call attend instead.";
    return nullptr;
  }
};

}  // namespace kvx
