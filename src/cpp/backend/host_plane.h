// One plane in the host's memory or, once it has spilled, in a mapped file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "base/mapping.h"

namespace kvx {

// A growable array of rows. A plane whose rows have 0 bytes is absent, and ignores every change.
class HostPlane {
 public:
  explicit HostPlane(int64_t row_bytes = 0) : row_bytes_(row_bytes) {}

  std::byte* data() const { return mapping_ ? mapping_->data() : nullptr; }
  int64_t row_bytes() const { return row_bytes_; }
  int64_t rows() const { return rows_; }
  int64_t bytes() const { return rows_ * row_bytes_; }
  // Returns an owner that keeps data() valid, even after the plane has grown or gone.
  std::shared_ptr<const void> share() const { return mapping_; }
  bool is_shared() const { return mapping_.use_count() > 1; }

  // The first `live_rows` rows keep their contents, also if this throws.
  void resize(int64_t rows, int64_t live_rows);
  // Tries once to get the addresses for so many rows in memory, so that growth moves nothing.
  void reserve(int64_t rows, int64_t live_rows) noexcept;
  // Returns an empty plane of that many rows, with addresses for `room` rows if it can get them.
  HostPlane fresh(int64_t rows, int64_t room) const;
  // The most rows that it can have without moving.
  int64_t room() const { return mapping_ ? mapping_->size() / row_bytes_ : 0; }
  void clear() noexcept;
  void move(int64_t to, int64_t from, int64_t rows) noexcept {
    if (!mapping_) return;
    std::memmove(data() + to * row_bytes_, data() + from * row_bytes_, rows * row_bytes_);
  }

  // Returns a copy of the plane in a file of its own, in which the copy also grows.
  HostPlane spilled_copy(const std::string& folder, int64_t live_rows) const;
  bool is_spilled() const { return file_ != nullptr; }

  // The rest are Mapping's calls of the same names, counted in rows.
  void populate(int64_t first, int64_t rows) noexcept {
    if (mapping_) mapping_->populate(first * row_bytes_, rows * row_bytes_);
  }
  void discard(int64_t first, int64_t rows) noexcept {
    if (mapping_) mapping_->discard(first * row_bytes_, rows * row_bytes_, is_shared());
  }
  bool is_resident(int64_t row) const { return mapping_->is_resident(row * row_bytes_); }
  void expect_random_reads(bool on) noexcept {
    if (mapping_) mapping_->expect_random_reads(on);
  }
  void read_ahead(int64_t first, int64_t rows) noexcept {
    if (mapping_) mapping_->read_ahead(first * row_bytes_, rows * row_bytes_);
  }
  void read_now(int64_t first, int64_t rows) const noexcept {
    if (mapping_) mapping_->read_now(first * row_bytes_, rows * row_bytes_);
  }

 private:
  void grow(int64_t bytes, int64_t live_bytes);
  // A shared mapping must keep its address and its size.
  bool can_change_mapping() const { return mapping_ && !is_shared(); }

  int64_t row_bytes_;
  int64_t rows_ = 0;
  bool has_reserved_ = false;
  std::shared_ptr<Mapping> mapping_;
  std::shared_ptr<File> file_;
};

}  // namespace kvx
