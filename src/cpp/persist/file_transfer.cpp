#include "persist/file_transfer.h"

#include <algorithm>
#include <vector>

#include "backend/devices.h"
#include "base/checksum.h"
#include "base/message.h"
#include "base/threads.h"

namespace kvx::persist {
namespace {

// What one system call moves is then still in the L2 cache for its checksum.
constexpr int64_t kBatchBytes = 256 << 10;
constexpr int64_t kFlushBytes = 8 << 20;

// Some pieces of a tensor's memory that one system call can move.
struct PieceBatch {
  std::span<const iovec> pieces;
  int64_t offset;  // in the tensor
  int64_t bytes;
};

template <class Body>
void for_each_batch(const TensorPlace& place, const Body& body) {
  iovec pieces[File::kMostPieces];
  size_t count = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  const auto end_batch = [&] {
    body(PieceBatch{{pieces, count}, offset, bytes});
    offset += bytes;
    bytes = 0;
    count = 0;
  };
  for (const SlotRun& run : place.runs) {
    std::byte* next = place.data + run.first * place.slot_bytes;
    std::byte* const end = next + run.count * place.slot_bytes;
    while (next < end) {
      const int64_t size = std::min<int64_t>(end - next, kBatchBytes - bytes);
      pieces[count] = {next, static_cast<size_t>(size)};
      ++count;
      next += size;
      bytes += size;
      if (bytes == kBatchBytes || count == File::kMostPieces) end_batch();
    }
  }
  if (count > 0) end_batch();
}

// Gives the host memory that stands for a batch: the pieces themselves, or else a buffer.
class Staging {
 public:
  explicit Staging(DLDevice memory)
      : device_(get_device(memory)), buffer_(is_host(memory) ? 0 : kBatchBytes) {}

  // Returns a fresh list, as a read or a write of the file uses it up.
  std::span<iovec> host_pieces(const PieceBatch& batch) {
    if (buffer_.empty()) return {pieces_, std::ranges::copy(batch.pieces, pieces_).out};
    pieces_[0] = {buffer_.data(), static_cast<size_t>(batch.bytes)};
    return {pieces_, 1};
  }

  void copy_from_device(const PieceBatch& batch) {
    for_staged(batch, [&](std::byte* staged, iovec piece) {
      device_.read_bytes(staged, piece.iov_base, piece.iov_len);
    });
  }
  void copy_to_device(const PieceBatch& batch) {
    for_staged(batch, [&](std::byte* staged, iovec piece) {
      device_.write_bytes(piece.iov_base, staged, piece.iov_len);
    });
  }
  void add_to(Checksum& checksum, const PieceBatch& batch) {
    for (const iovec& piece : host_pieces(batch)) checksum.add(piece.iov_base, piece.iov_len);
  }

 private:
  template <class Body>
  void for_staged(const PieceBatch& batch, const Body& body) {
    if (buffer_.empty()) return;
    std::byte* staged = buffer_.data();
    for (const iovec& piece : batch.pieces) {
      body(staged, piece);
      staged += piece.iov_len;
    }
  }

  Device& device_;
  std::vector<std::byte> buffer_;
  iovec pieces_[File::kMostPieces];
};

// These three return the tensor's checksum.
uint64_t write_tensor(File& file, int64_t start, const TensorPlace& place) {
  Staging staging(place.memory);
  Checksum checksum;
  int64_t flushed = 0;
  for_each_batch(place, [&](const PieceBatch& batch) {
    staging.copy_from_device(batch);
    file.write(start + batch.offset, staging.host_pieces(batch));
    staging.add_to(checksum, batch);
    if (batch.offset - flushed < kFlushBytes) return;
    file.start_flush(start + flushed, batch.offset - flushed);
    flushed = batch.offset;
  });
  return checksum.value();
}

uint64_t read_tensor(const File& file, int64_t start, const TensorPlace& place) {
  Staging staging(place.memory);
  Checksum checksum;
  for_each_batch(place, [&](const PieceBatch& batch) {
    file.read(start + batch.offset, staging.host_pieces(batch));
    staging.copy_to_device(batch);
    staging.add_to(checksum, batch);
  });
  return checksum.value();
}

uint64_t skim_tensor(const File& file, int64_t start, int64_t bytes) {
  Checksum checksum;
  std::vector<std::byte> buffer(std::min(bytes, kBatchBytes));
  for (int64_t offset = 0; offset < bytes; offset += kBatchBytes) {
    const int64_t size = std::min(bytes - offset, kBatchBytes);
    file.read(start + offset, buffer.data(), size);
    checksum.add(buffer.data(), size);
  }
  return checksum.value();
}

template <class Body>
void for_each_entry(const Header& header, const Body& body) {
  const int64_t bytes = header.entries.empty() ? 0 : header.entries.back().end;
  fallible_for(std::ssize(header.entries), threads_for(bytes / kBatchBytes), body);
}

}  // namespace

void write_entries(File& file, Header& header, std::span<const TensorPlace> places) {
  for_each_entry(header, [&](int64_t index) {
    Entry& entry = header.entries[index];
    entry.checksum = write_tensor(file, header.data_start + entry.begin, places[index]);
  });
}

void read_entries(const File& file, const Header& header, std::span<const TensorPlace> places) {
  for_each_entry(header, [&](int64_t index) {
    const Entry& entry = header.entries[index];
    const int64_t start = header.data_start + entry.begin;
    const uint64_t checksum = places[index].data
                                  ? read_tensor(file, start, places[index])
                                  : skim_tensor(file, start, entry.end - entry.begin);
    if (checksum == entry.checksum) return;
    fail<SnapshotError>("it is damaged: the tensor ", shown_text(entry.name),
                        " does not match its checksum.");
  });
}

}  // namespace kvx::persist
