#include "backend/host_plane.h"

namespace kvx {

void HostPlane::resize(int64_t rows, int64_t live_rows) {
  const int64_t bytes = rows * row_bytes_;
  const int64_t mapped_bytes = mapping_ ? mapping_->size() : 0;
  if (bytes > mapped_bytes) {
    grow(bytes, live_rows * row_bytes_);
  } else if (can_change_mapping() && !has_reserved_) {
    mapping_->shrink(bytes);
  }
  rows_ = rows;
}

void HostPlane::reserve(int64_t rows, int64_t live_rows) noexcept {
  if (has_reserved_ || !can_change_mapping() || is_spilled()) return;
  has_reserved_ = true;
  try {
    if (rows * row_bytes_ > mapping_->size()) grow(rows * row_bytes_, live_rows * row_bytes_);
  } catch (const std::exception&) {
    // The plane then grows as any other does.
  }
}

HostPlane HostPlane::fresh(int64_t rows, int64_t room) const {
  HostPlane plane(row_bytes_);
  plane.resize(rows, 0);
  plane.reserve(room, 0);
  return plane;
}

void HostPlane::grow(int64_t bytes, int64_t live_bytes) {
  if (can_change_mapping() && mapping_->remap(bytes)) return;
  if (file_) {
    // The file holds the rows, so a new mapping of it needs no copy.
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

void HostPlane::clear() noexcept {
  mapping_.reset();
  file_.reset();
  rows_ = 0;
  has_reserved_ = false;
}

HostPlane HostPlane::spilled_copy(const std::string& folder, int64_t live_rows) const {
  HostPlane copy(row_bytes_);
  if (row_bytes_ > 0) copy.file_ = std::make_shared<File>(File::nameless(folder));
  copy.resize(rows_, 0);
  if (mapping_) copy.file_->write(0, data(), live_rows * row_bytes_);
  return copy;
}

}  // namespace kvx
