// One layer's planes: the host's mapped pages, which shared Metal buffers wrap without a copy.
#pragma once

#include <array>
#include <span>

#include "backend/host_layer.h"
#include "metal/stream.h"

namespace kvx::metal {

// Its calls do for one layer what the KVCacheManager's of those names do.
class Layer {
 public:
  // It reserves addresses for no more than `most_slots`.
  Layer(const LayerLayout& layout, int64_t block_size, int64_t most_slots)
      : host_(layout, block_size), most_slots_(most_slots) {}

  HostLayer& host() { return host_; }
  // Returns the buffer that wraps a plane, which is made on first use. An absent plane has null.
  const Object& buffer(int plane);
  LayerPlanes planes();
  Buffers buffers(int64_t slots);

  void realloc(Stream& stream, int64_t slots, int64_t live_slots);
  void spill(const std::string& folder, int64_t live_slots);
  void discard(int64_t first_slot, int64_t slots) noexcept;
  void clear() noexcept;

  // These record launches. The first leaves centred rows to the second.
  void move(Stream& stream, const MoveArguments& moves);
  void move_centred(Stream& stream, const MoveArguments& moves, Frame frame);

 private:
  // Only an exported tensor shares this reference: launches take their own.
  bool is_exported(int plane) const { return buffers_[plane].use_count() > 1; }
  HostPlane fresh_plane(int plane, int64_t slots) const;
  void realloc_files(int64_t slots, int64_t live_slots);
  void realloc_memory(Stream& stream, int64_t slots, int64_t live_slots);

  HostLayer host_;
  int64_t most_slots_;
  std::array<Object, kPlanes> buffers_ = {};
};

}  // namespace kvx::metal
