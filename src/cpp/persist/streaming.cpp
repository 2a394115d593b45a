#include "persist/streaming.h"

#include <algorithm>

#include "backend/devices.h"
#include "base/checksum.h"
#include "base/message.h"
#include "base/threads.h"

namespace kvx::persist {
namespace {

// What one system call moves is still in the L2 cache for its checksum.
constexpr int64_t kBatchBytes = 256 << 10;
constexpr int64_t kFlushBytes = 8 << 20;

// Calls transfer(offset, pieces) for all of a place's bytes in order, and returns their checksum.
template <class Transfer>
uint64_t stream(const Place& place, bool fills_place, const Transfer& transfer) {
  std::vector<std::byte> staged(!is_host(place.memory) ? kBatchBytes : 0);
  Checksum checksum;
  iovec pieces[File::kMostPieces], used_up[File::kMostPieces];
  size_t count = 0;
  int64_t offset = 0, batched = 0;
  const auto flush = [&] {
    const auto stage = [&](bool reads) {
      for (size_t i = 0, at = 0; !staged.empty() && i < count; at += pieces[i++].iov_len) {
        const auto [own, bytes] = pieces[i];
        reads ? get_device(place.memory).read_bytes(&staged[at], own, bytes)
              : get_device(place.memory).write_bytes(own, &staged[at], bytes);
      }
    };
    const iovec whole{staged.data(), static_cast<size_t>(batched)};
    const auto on_host =
        staged.empty() || !count ? std::span<const iovec>(pieces, count) : std::span(&whole, 1);
    if (!fills_place) stage(true);
    std::ranges::copy(on_host, used_up);
    transfer(offset, std::span(used_up, on_host.size()));
    if (fills_place) stage(false);
    for (const iovec& piece : on_host) checksum.add(piece.iov_base, piece.iov_len);
    offset += std::exchange(batched, 0);
    count = 0;
  };
  for (const SlotRun& run : place.runs) {
    std::byte* at = place.data + run.first * place.slot_bytes;
    for (int64_t left = run.count * place.slot_bytes; left > 0;) {
      const int64_t bytes = std::min(left, kBatchBytes - batched);
      pieces[count++] = {at, static_cast<size_t>(bytes)};
      at += bytes, left -= bytes, batched += bytes;
      if (batched == kBatchBytes || count == File::kMostPieces) flush();
    }
  }
  flush();
  return checksum.value();
}

uint64_t checksum_in_file(const File& file, int64_t begin, int64_t end) {
  Checksum checksum;
  std::vector<std::byte> buffer(std::min(end - begin, kBatchBytes));
  for (int64_t at = begin; at < end; at += kBatchBytes) {
    const int64_t bytes = std::min(end - at, kBatchBytes);
    file.read(at, buffer.data(), bytes);
    checksum.add(buffer.data(), bytes);
  }
  return checksum.value();
}

template <class Body>
void for_each_entry(const Header& header, const Body& body) {
  const int64_t bytes = header.entries.empty() ? 0 : header.entries.back().end;
  fallible_for(std::ssize(header.entries), threads_for(bytes / kBatchBytes), body);
}

}  // namespace

void write_entries(File& file, Header& header, std::span<const Place> places) {
  for_each_entry(header, [&](int64_t index) {
    Entry& entry = header.entries[index];
    const int64_t start = header.data_start + entry.begin;
    int64_t flushed = 0;
    entry.checksum = stream(places[index], false, [&](int64_t offset, std::span<iovec> pieces) {
      file.write(start + offset, pieces);
      if (offset - flushed < kFlushBytes) return;
      file.start_flush(start + flushed, offset - flushed);
      flushed = offset;
    });
  });
}

void read_entries(const File& file, const Header& header, std::span<const Place> places) {
  for_each_entry(header, [&](int64_t index) {
    const Entry& entry = header.entries[index];
    const int64_t start = header.data_start + entry.begin;
    const auto read = [&](int64_t offset, std::span<iovec> pieces) {
      file.read(start + offset, pieces);
    };
    const uint64_t found = places[index].data
                               ? stream(places[index], true, read)
                               : checksum_in_file(file, start, header.data_start + entry.end);
    if (found == entry.checksum) return;
    fail<SnapshotError>("it is damaged: the tensor ", shown_text(entry.name),
                        " does not match its checksum.");
  });
}

}  // namespace kvx::persist
