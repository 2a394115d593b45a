#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "base/mapping.h"

namespace kvx {

// One growable buffer of slots. A plane of 0 bytes a slot is absent, and every call ignores it.
class HostPlane {
 public:
  explicit HostPlane(int64_t slot_bytes) : slot_bytes_(slot_bytes) {}

  std::byte* data() const { return mapping_ ? mapping_->data() : nullptr; }
  std::shared_ptr<const void> share() const { return mapping_; }
  bool exported() const { return mapping_.use_count() > 1; }
  int64_t slot_bytes() const { return slot_bytes_; }
  int64_t slots() const { return slots_; }
  int64_t bytes() const { return slots_ * slot_bytes_; }

  void resize(int64_t slots, int64_t live_slots) {
    remap(slots * slot_bytes_, live_slots * slot_bytes_);
    slots_ = slots;
  }
  // The same slots in a file of their own, where they also grow.
  HostPlane spilled(const std::string& folder, int64_t live_slots) const {
    HostPlane plane(slot_bytes_);
    if (slot_bytes_ > 0) plane.file_ = std::make_shared<File>(File::nameless(folder));
    plane.resize(slots_, 0);
    if (mapping_) plane.file_->write(0, data(), live_slots * slot_bytes_);
    return plane;
  }
  void populate(int64_t first, int64_t slots) noexcept {
    if (mapping_) mapping_->populate(first * slot_bytes_, slots * slot_bytes_);
  }
  void discard(int64_t first, int64_t slots) noexcept {
    if (mapping_) mapping_->discard(first * slot_bytes_, slots * slot_bytes_);
  }
  bool is_spilled() const { return file_ != nullptr; }
  bool is_resident(int64_t slot) const { return mapping_->is_resident(slot * slot_bytes_); }
  void expect_random_reads(bool on) noexcept {
    if (mapping_) mapping_->expect_random_reads(on);
  }
  void read_ahead(int64_t first, int64_t slots) noexcept {
    if (mapping_) mapping_->read_ahead(first * slot_bytes_, slots * slot_bytes_);
  }
  void move(int64_t to, int64_t from, int64_t slots) noexcept {
    if (!mapping_) return;
    std::memmove(data() + to * slot_bytes_, data() + from * slot_bytes_, slots * slot_bytes_);
  }
  void clear() noexcept {
    mapping_.reset();
    file_.reset();
    slots_ = 0;
  }

 private:
  void remap(int64_t bytes, int64_t live_bytes) {
    if (bytes <= (mapping_ ? mapping_->size() : 0)) {
      // A larger growth that failed in a later plane may have left this one too large.
      if (mapping_ && !exported()) mapping_->shrink(bytes);
      return;
    }
    if (mapping_ && !exported() && mapping_->remap(bytes)) return;
    if (file_) {
      mapping_ = std::make_shared<Mapping>(bytes, file_);
      return;
    }
    auto larger = std::make_shared<Mapping>(bytes);
    if (mapping_) {
      larger->populate(0, live_bytes);
      std::memcpy(larger->data(), data(), live_bytes);
    }
    mapping_ = std::move(larger);
  }

  int64_t slot_bytes_;
  int64_t slots_ = 0;
  std::shared_ptr<Mapping> mapping_;
  std::shared_ptr<File> file_;
};

}  // namespace kvx
