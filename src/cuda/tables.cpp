#include "cuda/tables.h"

#include <algorithm>
#include <cstring>

namespace kvx::cuda {

const void* Uploads::send(Work& work, std::span<const std::byte> bytes) {
  auto entry = std::ranges::find_if(entries_, [&](const Entry& known) {
    return known.stream == work.stream_id() && known.bytes.size() == bytes.size() &&
           (bytes.empty() || std::memcmp(known.bytes.data(), bytes.data(), bytes.size()) == 0);
  });
  if (entry == entries_.end()) {
    entry = entries_.end() - 1;
    entry->stream = kAnyStream;  // so that it matches nothing if the upload fails
    entry->bytes.assign(bytes.begin(), bytes.end());
    entry->copy = work.allocate(std::ssize(bytes));
    work.write(entry->copy.get(), bytes.data(), std::ssize(bytes));
    entry->stream = work.stream_id();
  }
  std::rotate(entries_.begin(), entry, entry + 1);
  return entries_[0].copy.get();
}

Tables Uploads::send(Work& work, std::span<const Segment> segments, int64_t block_size) {
  packed_.pack(segments, block_size);
  return packed_.at(send(work, packed_.bytes()));
}

}  // namespace kvx::cuda
