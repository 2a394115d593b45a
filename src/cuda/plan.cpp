// A GPU's part of a kvx::Plan. A graph replays fixed addresses, so all that a step's kernels use
// besides the planes and the caller's tensors lies in one workspace. That has:
//
//   the step's part    the tasks, and the segments and exact copies of each layer that has its own.
//                      It is made on the host and sent in one copy.
//   the tables         of each layer group, of which only the entries in use are sent
//   the frames         of each centred layer, which are sent when they change
//   the partials
#include <algorithm>
#include <optional>
#include <set>
#include <tuple>

#include "backend/limits.h"
#include "base/message.h"
#include "cuda/manager.h"
#include "cuda/transfer.h"

namespace kvx::cuda {

class FixedPlan final : public DevicePlan {
 public:
  FixedPlan(CudaKVCacheManager& manager, const PlanShape& shape)
      : manager_(manager), layout_(*manager.layout_), shape_(shape), groups_(shape.blocks.size()) {
    const InContext current(manager.gpu_);
    for (int layer = 0; layer < std::ssize(layout_.layers); ++layer) add_layer(layer);
    step_bytes_.resize(used_bytes_);
    for (int group = 0; group < std::ssize(groups_); ++group) {
      groups_[group].packed.pack(longest_segments(group), layout_.block_size);
      groups_[group].offset = add_to_workspace(groups_[group].packed.device_bytes());
    }
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      layers_[layer].frames_offset = add_to_workspace(shape.sequences * frame_stride(layer));
    }
    int64_t partial_bytes = 0;
    for (const Tasks& tasks : tasks_) {
      partial_bytes = std::max(partial_bytes, tasks.schedule.partial_bytes());
    }
    partials_offset_ = add_to_workspace(partial_bytes);
  }

  // The size includes room to align a workspace that starts anywhere.
  int64_t workspace_bytes() const override { return used_bytes_ + kAlignment; }

  void bind(const Tensor* given) override {
    manager_.in_order([&](Work& work) {
      if (given) {
        workspace_ = work.to_gpu(*given);
      } else {
        workspace_ = work.allocate(Tensor(nullptr, kUInt8, {workspace_bytes()}));
      }
      work.gpu.allocator.note_use(workspace_.bytes(), kAnyStream);
      start_ = reinterpret_cast<std::byte*>(round_up(address_of(workspace_.bytes()), kAlignment));
      // Until the first step is sent, there are no tokens and no tasks, and a replay does nothing.
      check(driver().cuMemsetD8Async(address_of(start_), 0, partials_offset_, work.stream),
            "make the plan");
    });
  }

  bool is_current() const override {
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!manager_.layers_[i].is_still_at(layers_[i].planes)) return false;
      const CudaKVCacheManager* const owner = owner_of_copies(i);
      if (owner && !owner->layers_[0].is_still_at(layers_[i].planes_of_copies)) return false;
    }
    return true;
  }

  void set_tables(int layer_group, std::span<const Segment> segments) override {
    groups_[layer_group].packed.pack(segments, layout_.block_size);
    for (Tasks& tasks : tasks_) {
      if (layout_.layers[tasks.layer].layer_group != layer_group) continue;
      const Jobs jobs = jobs_of(tasks.layer, segments);
      tasks.schedule.split(jobs.pair());
      put(tasks.offset, tasks.schedule.bytes());
    }
  }

  // The layer's segments are those of its group, with its own exact tokens and frames.
  void set_layer(int layer, std::span<const Segment> segments, std::span<const Segment> of_copies,
                 bool has_new_frames) override {
    PlannedLayer& planned = layers_[layer];
    const Group& group = groups_[layout_.layers[layer].layer_group];
    put(*planned.segments_offset, group.packed.segments());
    auto* const packed = reinterpret_cast<PackedSegment*>(&step_bytes_[*planned.segments_offset]);
    const int64_t blocks_offset = group.offset + std::ssize(group.packed.segments());
    for (size_t i = 0; i < segments.size(); ++i) {
      packed[i].exact_head = static_cast<int32_t>(segments[i].exact_head);
      packed[i].exact_from = static_cast<int32_t>(segments[i].exact_from);
      const int64_t frame_offset = planned.frames_offset + i * frame_stride(layer);
      packed[i].first_frame_word = (frame_offset - blocks_offset) / 4;
    }
    if (!of_copies.empty()) {
      planned.copies.pack(of_copies, 1);
      put(planned.copies_offset, planned.copies.bytes());
    }
    if (has_new_frames) send_frames(layer, segments);
  }

  void send() override {
    manager_.in_order([&](Work& work) {
      work.write_in_pieces(start_, step_bytes_);
      for (const Group& group : groups_) {
        work.write_in_pieces(start_ + group.offset, group.packed.bytes());
      }
    });
    // The replay in this stream will also use the planes of the copies.
    for (CudaKVCacheManager* const owner : owners_) owner->in_order([](Work&) {});
  }

  void run(int layer, const TransferJob* store, const AttendJob& job, bool is_in_step) override {
    CudaKVCacheManager* const copies = owner_of_copies(layer);
    // A captured launch does not run yet, so it must not be ordered with the cache's other work.
    if (Work work(manager_.gpu_, Work::kAllowCapture); work.is_captured()) {
      manager_.was_captured_ = true;
      if (copies) copies->was_captured_ = true;
      launch(work, layer, store, job);
      return;
    }
    if (!is_in_step) {
      fail("run: the plan has not advanced since it was made, or since the sequences were edited.",
           " Call advance() before each step.");
    }
    manager_.in_order([&](Work& work) { launch(work, layer, store, job); }, copies);
  }

 private:
  static constexpr int64_t kAlignment = 256;

  struct Group {
    PackedTables packed;
    int64_t offset = 0;
  };
  // Layers that are alike share these.
  struct Tasks {
    int layer;  // the first of them
    Schedule schedule = {};
    int64_t offset = 0;
  };
  struct PlannedLayer {
    size_t tasks = 0;
    std::optional<int64_t> segments_offset;  // if it has segments of its own
    PackedTables copies;
    int64_t copies_offset = 0;
    int64_t frames_offset = 0;
    // The plan keeps the planes alive, so that even an outdated graph touches no freed memory.
    PlaneMemory planes, planes_of_copies;
  };
  struct Jobs {
    JobPair pair() const { return {stored, copies ? &*copies : nullptr}; }

    AttendJob stored;
    std::optional<AttendJob> copies = {};
  };

  CudaKVCacheManager* owner_of_copies(size_t layer) const {
    return static_cast<CudaKVCacheManager*>(shape_.owners_of_copies[layer]);
  }
  int64_t frame_stride(size_t layer) const {
    return round_up(layout_.layers[layer].frame_bytes(), 4);
  }

  // Returns the offset of the added bytes.
  int64_t add_to_workspace(int64_t bytes) {
    const int64_t offset = used_bytes_;
    used_bytes_ += round_up(bytes, kAlignment);
    return offset;
  }
  void put(int64_t offset, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, step_bytes_.begin() + offset);
  }

  // Everything is sized for the longest sequences that the plan allows.
  std::vector<Segment> longest_segments(int layer_group) const {
    const int64_t end = std::min(shape_.blocks[layer_group] * layout_.block_size, kMaxTokens);
    return std::vector(shape_.sequences, Segment{.end = end, .count = shape_.queries});
  }

  bool are_alike(int first, int second) const {
    const auto traits = [&](int index) {
      const LayerLayout& layer = layout_.layers[index];
      return std::tuple(layer.layer_group, layer.keys.heads, layer.keys.dim, layer.values.dim,
                        layer.keys.format, layer.values.format, layer.precision,
                        layer.has_exact_copy);
    };
    return traits(first) == traits(second);
  }

  void add_layer(int layer) {
    const LayerLayout& layout = layout_.layers[layer];
    PlannedLayer& planned = layers_.emplace_back();
    planned.planes = manager_.layers_[layer].memory();
    if (layout.has_exact_copy || layout.is_centred()) {
      planned.segments_offset = add_to_workspace(shape_.sequences * sizeof(PackedSegment));
    }
    if (CudaKVCacheManager* const owner = owner_of_copies(layer)) {
      owners_.insert(owner);
      planned.planes_of_copies = owner->layers_[0].memory();
      planned.copies.pack(most_copies_, 1);
      planned.copies_offset = add_to_workspace(planned.copies.device_bytes());
    }
    const auto known = std::ranges::find_if(
        tasks_, [&](const Tasks& tasks) { return are_alike(tasks.layer, layer); });
    planned.tasks = known - tasks_.begin();
    if (known != tasks_.end()) return;
    Tasks& tasks = tasks_.emplace_back(Tasks{layer});
    const std::vector<Segment> longest = longest_segments(layout.layer_group);
    tasks.schedule.make_fixed(manager_.gpu_, jobs_of(layer, longest).pair());
    tasks.offset = add_to_workspace(std::ssize(tasks.schedule.bytes()));
  }

  Jobs with_copies(int layer, const AttendJob& job) const {
    Jobs jobs{job};
    if (CudaKVCacheManager* const owner = owner_of_copies(layer)) {
      const LayerPlanes planes = owner->planes(0);
      jobs.copies = split_off_copies(jobs.stored, planes.keys, planes.values, layout_.exact.last);
      jobs.copies->segments = most_copies_;
    }
    return jobs;
  }

  // Returns jobs with no tensors, which only serve to split the work.
  Jobs jobs_of(int layer, std::span<const Segment> segments) const {
    const LayerLayout& layout = layout_.layers[layer];
    const LayerPlanes planes = manager_.planes(layer);
    const int64_t window = layout_.layer_groups[layout.layer_group].window;
    return with_copies(layer, {.keys = planes.keys,
                               .values = planes.values,
                               .segments = segments,
                               .query_heads = shape_.query_heads,
                               .rule = {.causal = true,
                                        .window = static_cast<int32_t>(window),
                                        .sink_tokens = static_cast<int32_t>(layout_.sink_tokens)},
                               .precision = layout.precision});
  }

  void send_frames(int layer, std::span<const Segment> segments) {
    std::vector<std::byte> bytes(segments.size() * frame_stride(layer));
    for (size_t i = 0; i < segments.size(); ++i) {
      std::ranges::copy(std::as_bytes(segments[i].frame), &bytes[i * frame_stride(layer)]);
    }
    manager_.in_order(
        [&](Work& work) { work.write_in_pieces(start_ + layers_[layer].frames_offset, bytes); });
  }

  void launch(Work& work, int layer, const TransferJob* store, const AttendJob& job) const {
    const PlannedLayer& planned = layers_[layer];
    const Group& group = groups_[layout_.layers[layer].layer_group];
    const Jobs jobs = with_copies(layer, job);
    WaveArguments arguments = wave_arguments(work, jobs.pair());
    Tables& tables = arguments.sources[kStored].tables;
    tables = group.packed.at(start_ + group.offset);
    if (planned.segments_offset) {
      tables.segments = reinterpret_cast<const PackedSegment*>(start_ + *planned.segments_offset);
    }
    std::optional<CopyTarget> copies;
    if (jobs.copies) {
      copies.emplace(CopyTarget{jobs.copies->keys, jobs.copies->values,
                                planned.copies.at(start_ + planned.copies_offset)});
      arguments.sources[kCopies].tables = copies->tables;
    }
    if (store) {
      launch_transfer(work, *store, Direction::kStore, tables, shape_.sequences * shape_.queries,
                      copies ? &*copies : nullptr);
    }
    const Tasks& tasks = tasks_[planned.tasks];
    auto* const partials = reinterpret_cast<float*>(start_ + partials_offset_);
    tasks.schedule.run(work, arguments, start_ + tasks.offset, partials);
  }

  CudaKVCacheManager& manager_;
  const Layout& layout_;
  const PlanShape shape_;
  const std::vector<Segment> most_copies_ = std::vector(
      shape_.sequences,
      Segment{.end = shape_.copies, .count = shape_.queries, .exact_head = layout_.exact.first});
  std::set<CudaKVCacheManager*> owners_;  // of copies
  std::vector<Group> groups_;
  std::vector<Tasks> tasks_;
  std::vector<PlannedLayer> layers_;
  std::vector<std::byte> step_bytes_;
  int64_t used_bytes_ = 0;
  int64_t partials_offset_ = 0;
  Tensor workspace_;
  std::byte* start_ = nullptr;  // the aligned address that offsets count from
};

std::unique_ptr<DevicePlan> CudaKVCacheManager::plan(const PlanShape& shape, std::string& reason) {
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    const auto* const copies = static_cast<CudaKVCacheManager*>(shape.owners_of_copies[layer]);
    if (!layers_[layer].host() && !(copies && copies->layers_[0].host())) continue;
    reason = text("layer ", layer, " has spilled, or would with room for max_tokens,",
                  " and the CPU serves it. Raise memory_limit.");
    return nullptr;
  }
  return std::make_unique<FixedPlan>(*this, shape);
}

}  // namespace kvx::cuda
