// Saving and loading a sequence. docs/storage-formats.md describes the file.
#include "persist/snapshot.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <system_error>

#include "backend/limits.h"
#include "base/message.h"
#include "cache/sparse/sparse_step.h"
#include "persist/snapshot_tensors.h"

namespace kvx {
namespace {

using core::Contents;
using persist::Entry;
using persist::Extent;
using persist::Header;
using persist::Kept;
using persist::shown_text;
using persist::SlotRun;
using persist::Tensors;
using Run = core::PositionMap::Run;

// Puts the operation and the path before the cause of an error.
template <class Action>
auto on_file(const char* operation, const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const std::system_error& error) {
    fail<SnapshotError>("cannot ", operation, " ", shown_text(path), ": ", error.code().message(),
                        ".");
  } catch (const SnapshotError& error) {
    fail<SnapshotError>("cannot ", operation, " ", shown_text(path), ": ", error.what());
  }
}

// Opening a named pipe would wait for a writer.
File open_snapshot(const std::string& path) { return File(path, O_RDONLY | O_NONBLOCK); }

const Entry* find_entry(const Header& header, std::string_view name) {
  const auto found = std::ranges::find(header.entries, name, &Entry::name);
  return found == header.entries.end() ? nullptr : &*found;
}

const std::string& field(const Header& header, const std::string& name) {
  const auto found = header.metadata.find(name);
  if (found == header.metadata.end()) fail<SnapshotError>("it is damaged: it lacks ", name, ".");
  return found->second;
}

int64_t count_field(const Header& header, const std::string& name, int64_t most) {
  const std::string& digits = field(header, name);
  int64_t count = -1;
  const char* const end = digits.data() + digits.size();
  if (std::from_chars(digits.data(), end, count).ptr != end || count < 0 || count > most) {
    fail<SnapshotError>("it is damaged: its ", name, " is ", shown_text(digits),
                        " but must be from 0 to ", most, ".");
  }
  return count;
}

void check_identity(const Header& header, const Layout& layout) {
  for (const auto& [name, own] : persist::identity(layout)) {
    const std::string& saved = field(header, name);
    if (saved == own) continue;
    fail<SnapshotError>("its ", name, " is ", shown_text(saved), " but the cache's is ",
                        shown_text(own), ". Load it into a cache like the one that saved it.");
  }
}

void check_entries(const Header& header, const std::vector<Entry>& wanted) {
  const auto [found, missed] =
      std::ranges::mismatch(header.entries, wanted, [](const Entry& a, const Entry& b) {
        return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape;
      });
  if (found == header.entries.end() && missed == wanted.end()) return;
  fail<SnapshotError>("it is damaged: the tensor ",
                      shown_text((missed == wanted.end() ? found : missed)->name),
                      " does not fit its length and geometry.");
}

void check_positions(const std::vector<Run>& runs, int64_t length) {
  Run last{-1, 1};
  for (const Run& run : runs) {
    if (run.index <= last.index || run.index > length || run.offset < last.offset ||
        run.offset > INT64_MAX / 4) {
      fail<SnapshotError>("it is damaged: its position_offsets do not increase.");
    }
    last = run;
  }
}

Extent extent_of(const Header& header, const Layout& layout) {
  const int64_t length = count_field(header, "length", kMaxTokens);
  Extent extent{length, count_field(header, "reach", layout.least_window ? length : 0), false};
  std::map<std::string_view, int64_t> rows;
  for (const Entry& entry : header.entries) {
    extent.has_importance |= entry.name.ends_with(".importance");
    rows[entry.name] = entry.shape.empty() ? 0 : entry.shape[0];
  }
  for (size_t layer = 0; layout.exact_layers && layer < layout.layers.size(); ++layer) {
    const auto count = [&](const char* end, int64_t most) {
      const auto found = rows.find(text("layers.", layer, ".", end, "_keys"));
      return found == rows.end() ? 0 : std::min(found->second, most);
    };
    const int64_t first = count("first", std::min(layout.exact.first, length));
    extent.exact.push_back({first, count("last", std::min(layout.exact.last, length - first))});
  }
  return extent;
}

void take_exact_slots(core::CacheState& cache, Contents& contents, const Extent& extent) {
  for (int layer = 0; layer < std::ssize(extent.exact); ++layer) {
    if (!cache.layout.layers[layer].has_exact_copy) continue;
    const auto [first, last] = extent.exact[layer];
    core::ExactCopy& copy = contents.exact[layer];
    copy.slots.reserve(first + last);
    cache.exact.make_room("load", layer, first + last);
    copy.head = first;
    copy.from = extent.length - last;
    cache.exact.extend(layer, copy, first + last);
  }
}

// Gives empty contents the blocks of such a snapshot.
void take_blocks(core::CacheState& cache, Contents& contents, int64_t length, int64_t reach) {
  const Layout& layout = cache.layout;
  const int64_t size = layout.block_size;
  const auto gap = [&](int group) {
    return std::max<int64_t>(Kept(layout, group, length, reach).first / size - layout.sink_blocks,
                             0);
  };
  std::vector<int64_t> counts;
  for (int group = 0; group < cache.groups(); ++group) {
    counts.push_back(ceil_div(length, size) - gap(group));
  }
  cache.storage.make_room("load", counts);
  for (int group = 0; group < cache.groups(); ++group)
    contents.tables[group].reserve(counts[group] + 1);
  for (int group = 0; group < cache.groups(); ++group) {
    core::BlockTable& table = contents.tables[group];
    table.skip(gap(group));
    cache.fill_table(table, group, length - gap(group) * size, 0);
  }
  contents.start_at(length, reach);
  contents.loaded_reach = reach;
  cache.storage.trim();
}

}  // namespace

void Sequence::save(const std::string& path, std::optional<TokenIds> tokens) const {
  persist::save_snapshot(*this, path, tokens, state_->cache->layout.model_id);
}

void persist::save_snapshot(const Sequence& sequence, const std::string& path,
                            std::optional<TokenIds> tokens, const std::string& model_id) {
  on_file("save", path, [&] {
    auto lock = core::Access::state(sequence).enter("save");
    core::Access::state(sequence).check_between_steps("save");
    core::CacheState& cache = *core::Access::state(sequence).cache;
    const Contents& contents = core::Access::state(sequence).contents;
    const int64_t length = contents.claimed, reach = std::min(contents.reach, length);
    if (tokens && std::ssize(*tokens) != length) {
      fail("save: tokens has ", tokens->size(), " ids but the sequence holds ", length,
           " tokens. Pass one id for each, or none.");
    }
    Header header;
    for (auto& pair : persist::identity(cache.layout)) header.metadata.insert(std::move(pair));
    header.metadata["model_id"] = model_id;
    header.metadata["length"] = text(length);
    header.metadata["reach"] = text(reach);
    if (contents.edited_from) {
      header.metadata["edited_from"] = text(std::min(*contents.edited_from, length));
    }
    Tensors tensors;
    if (tokens) tensors.add_integers("tokens", {length}, tokens->data());
    const std::vector<Run>& runs = contents.positions.runs();
    if (!runs.empty()) tensors.add_integers("position_offsets", {std::ssize(runs), 2}, runs.data());
    Extent extent{length, reach, cache.layout.sparse.has_value()};
    for (const core::ExactCopy& copy : contents.exact) {
      extent.exact.push_back(
          {copy.head, std::min(copy.length() - copy.from, cache.layout.exact.last)});
    }
    tensors.add_planes(cache, extent, &contents);
    auto [entries, places] = tensors.lay_out();
    header.entries = std::move(entries);
    header.data_start = std::ssize(persist::encode_header(header));

    Replacement replacement(path);
    persist::write_entries(replacement.file(), header, places);
    lock.unlock();
    const std::string start = persist::encode_header(header);
    replacement.file().write(0, start.data(), start.size());
    replacement.commit();
  });
}

Sequence Cache::load(const std::string& path) {
  return on_file("load", path, [&] {
    const File file = open_snapshot(path);
    const Header header = persist::read_header(file);
    check_identity(header, state_->layout);
    const Extent extent = extent_of(header, state_->layout);
    const int64_t length = extent.length;
    const Entry* const offsets = find_entry(header, "position_offsets");
    std::vector<Run> runs(offsets ? std::min((offsets->end - offsets->begin) / 16, length + 1) : 0);
    const auto tensors_of = [&](const Contents* contents) {
      Tensors tensors;
      if (find_entry(header, "tokens")) tensors.add_integers("tokens", {length}, nullptr);
      if (offsets) tensors.add_integers("position_offsets", {std::ssize(runs), 2}, runs.data());
      tensors.add_planes(*state_, extent, contents);
      return tensors;
    };
    check_entries(header, tensors_of(nullptr).lay_out().first);

    Sequence sequence(state_);
    const auto lock = state_->enter();
    Contents& contents = sequence.state_->contents;
    if (header.metadata.contains("edited_from")) {
      contents.edited_from = count_field(header, "edited_from", length);
    }
    take_blocks(*state_, contents, length, extent.reach);
    take_exact_slots(*state_, contents, extent);
    persist::read_entries(file, header, tensors_of(&contents).lay_out().second);
    check_positions(runs, length);
    contents.positions = core::PositionMap(std::move(runs));
    for (int layer = 0; layer < std::ssize(contents.choices); ++layer) {
      if (!extent.has_importance) core::zero_importance(*state_, contents, layer, 0, length);
      core::refresh_anchors(*state_, contents, layer, 0, length, length);
    }
    return sequence;
  });
}

SnapshotInfo inspect_snapshot(const std::string& path, bool verify) {
  return on_file("inspect", path, [&] {
    const File file = open_snapshot(path);
    Header header = persist::read_header(file);
    const int64_t length = count_field(header, "length", kMaxTokens);
    SnapshotInfo info{file.size(), header.metadata};
    if (!verify) std::erase_if(header.entries, [](auto& entry) { return entry.name != "tokens"; });
    std::vector<persist::Place> places(header.entries.size());
    const SlotRun all{0, length};
    if (const Entry* const tokens = find_entry(header, "tokens")) {
      check_entries({{}, {*tokens}}, {{"tokens", kInt64, {length}}});
      places[tokens - header.entries.data()] = {
          reinterpret_cast<std::byte*>(info.tokens.emplace(length).data()),
          sizeof(int64_t),
          {&all, 1}};
    }
    persist::read_entries(file, header, places);
    return info;
  });
}

}  // namespace kvx
