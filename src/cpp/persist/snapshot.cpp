// Saving and loading a sequence. docs/storage-formats.md describes the file.
#include "persist/snapshot.h"

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <system_error>

#include "backend/limits.h"
#include "base/message.h"
#include "base/replacement.h"
#include "cache/handles.h"
#include "cache/sparse/summaries.h"
#include "persist/identity.h"
#include "persist/snapshot_tensors.h"

namespace kvx::persist {
namespace {

using PositionRun = core::PositionMap::Run;

// Puts the operation and the path before the cause of an error.
template <class Action>
auto naming_file(const char* operation, const std::string& path, const Action& action) {
  try {
    return action();
  } catch (const std::system_error& error) {
    fail<SnapshotError>("cannot ", operation, " ", shown_text(path), ": ", error.code().message(),
                        ".");
  } catch (const SnapshotError& error) {
    fail<SnapshotError>("cannot ", operation, " ", shown_text(path), ": ", error.what());
  }
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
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
  if (const bool is_shifted = !layout.ropes.empty();
      is_shifted != header.metadata.contains("shift")) {
    fail<SnapshotError>("it was saved ", is_shifted ? "without" : "with",
                        " shift, but the cache is ", is_shifted ? "with" : "without",
                        ". Load it into a cache like the one that saved it.");
  }
  for (const auto& [name, wanted] : identity(layout)) {
    const std::string& saved = field(header, name);
    if (saved == wanted) continue;
    if (name == "model_id" && saved == former_model_id(wanted)) continue;
    if (name == "cohort_tokens") {
      fail<SnapshotError>("its kv4 tokens are in cohorts of ", shown_text(saved),
                          " but the cache's are in ones of ", wanted,
                          ". Build the cache with that number as its block_size.");
    }
    fail<SnapshotError>("its ", name, " is ", shown_text(saved), " but the cache's is ",
                        shown_text(wanted), ". Load it into a cache like the one that saved it.");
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

void check_positions(const std::vector<PositionRun>& runs, int64_t length) {
  PositionRun last{-1, 1};
  for (const PositionRun& run : runs) {
    if (run.index <= last.index || run.index > length || run.offset < last.offset ||
        run.offset > INT64_MAX / 4) {
      fail<SnapshotError>("it is damaged: its position_offsets do not increase.");
    }
    last = run;
  }
}

SnapshotShape shape_in(const Header& header, const Layout& layout) {
  const int64_t length = count_field(header, "length", kMaxTokens);
  const int64_t floor = count_field(header, "reach", layout.least_window ? length : 0);
  SnapshotShape shape{length, floor, false};
  std::map<std::string_view, int64_t> rows;
  for (const Entry& entry : header.entries) {
    shape.has_importance |= entry.name.ends_with(".importance");
    rows[entry.name] = entry.shape.empty() ? 0 : entry.shape[0];
  }
  if (layout.exact_layers == 0) return shape;
  for (size_t layer = 0; layer < layout.layers.size(); ++layer) {
    const auto count_copies = [&](const char* end, int64_t most) {
      const auto found = rows.find(text("layers.", layer, ".", end, "_keys"));
      return found == rows.end() ? 0 : std::min(found->second, most);
    };
    const int64_t first = count_copies("first", std::min(layout.exact.first, length));
    const int64_t last = count_copies("last", std::min(layout.exact.last, length - first));
    shape.exact.push_back({first, last});
  }
  return shape;
}

SnapshotShape shape_of(const core::Contents& contents, const Layout& layout) {
  const int64_t length = contents.tokens.length();
  SnapshotShape shape{length, std::min(contents.tokens.rollback_floor(), length),
                      layout.sparse && !layout.has_sketches()};
  if (layout.exact_layers == 0) return shape;
  for (int layer = 0; layer < std::ssize(layout.layers); ++layer) {
    const core::ExactCopy& copy = contents.exact[layer];
    const int64_t latest = copy.length() - copy.latest_begin();
    shape.exact.push_back({copy.first_end(), std::min(latest, layout.exact.last)});
  }
  return shape;
}

// The header must already have the fields of every snapshot, so that a clash with them is found.
void add_callers_metadata(Header& header, const Metadata& metadata) {
  constexpr std::string_view kOtherOwnNames[] = {"checksums", "cohort_tokens", "edited_from",
                                                 "header_checksum", "shift"};
  for (const auto& [name, value] : metadata) {
    if (name.starts_with("kvx_") || std::ranges::count(kOtherOwnNames, name) > 0 ||
        !header.metadata.emplace(name, value).second) {
      fail("save: metadata has the key ", shown_text(name), ", which is kvx's own. Rename it.");
    }
  }
}

void write_snapshot(const core::SequenceState& sequence, const std::string& path,
                    const SnapshotExtras& extras) {
  const auto& [tokens, metadata, model_id, state] = extras;
  auto lock = sequence.enter("save");
  sequence.check_between_steps("save");
  core::CacheState& cache = sequence.cache();
  const core::Contents& contents = sequence.contents();
  const SnapshotShape shape = shape_of(contents, cache.layout());
  if (tokens && std::ssize(*tokens) != shape.length) {
    fail("save: tokens has ", tokens->size(), " ids but the sequence holds ", shape.length,
         " tokens. Pass one id for each, or none.");
  }
  Header header;
  for (auto& field : identity(cache.layout())) header.metadata.insert(std::move(field));
  header.metadata["model_id"] = model_id;
  header.metadata["length"] = text(shape.length);
  header.metadata["reach"] = text(shape.rollback_floor);
  if (const std::optional<int64_t> first_edited = contents.history.first_edited()) {
    header.metadata["edited_from"] = text(std::min(*first_edited, shape.length));
  }
  add_callers_metadata(header, metadata);
  SnapshotTensors tensors;
  if (tokens) tensors.add_integers("tokens", {shape.length}, tokens->data());
  core::PositionMap positions = contents.history.positions();
  positions.truncate(shape.length);  // A step that failed may have placed later tokens.
  const std::vector<PositionRun>& runs = positions.runs();
  if (!runs.empty()) tensors.add_integers("position_offsets", {std::ssize(runs), 2}, runs.data());
  const std::vector<uint8_t> frames = contents.tokens.frames().bytes();
  tensors.add_bytes("frames", std::ssize(frames), frames.data());
  tensors.add_bytes(kStateName, std::ssize(state), state.data());
  tensors.add_layers(cache, shape, &contents, Direction::kGather);
  FileOrder order = tensors.in_file_order();
  header.entries = std::move(order.entries);
  header.data_start = std::ssize(encode_header(header));

  Replacement replacement(path);
  write_entries(replacement.file(), header, order.places);
  lock.unlock();  // other calls need not wait for the disk
  // The header comes last, as it holds the tensors' checksums.
  const std::string start = encode_header(header);
  replacement.file().write(0, start.data(), start.size());
  replacement.commit();
}

// Gives an empty sequence the slots of such a snapshot.
void take_slots(core::CacheState& cache, core::Contents& contents, const SnapshotShape& shape) {
  cache.pager().take_blocks("load", contents.tokens, shape.length, shape.rollback_floor);
  for (int layer = 0; layer < std::ssize(shape.exact); ++layer) {
    if (!cache.layout().layers[layer].has_exact_copy) continue;
    cache.exact().take_slots("load", contents.exact, layer, shape.exact[layer], shape.length);
  }
}

Sequence read_snapshot(Cache& handle, const std::string& path, std::string& state) {
  core::CacheState& cache = core::cache_of(handle);
  const File file = open_snapshot(path);
  const Header header = read_header(file);
  check_identity(header, cache.layout());
  const SnapshotShape shape = shape_in(header, cache.layout());
  const int64_t length = shape.length;
  std::vector<PositionRun> runs;
  const Entry* const offsets = find_entry(header, "position_offsets");
  if (offsets) {
    const int64_t rows = (offsets->end - offsets->begin) / int64_t{sizeof(PositionRun)};
    runs.resize(std::min(rows, length + 1));
  }
  std::vector<uint8_t> frames(core::Frames::size(cache.layout()));
  const Entry* const saved_state = find_entry(header, kStateName);
  const int64_t state_bytes = saved_state ? saved_state->end - saved_state->begin : 0;
  const auto tensors_of = [&](const core::Contents* contents) {
    SnapshotTensors tensors;
    if (find_entry(header, "tokens")) tensors.add_integers("tokens", {length}, nullptr);
    if (offsets) tensors.add_integers("position_offsets", {std::ssize(runs), 2}, runs.data());
    tensors.add_bytes("frames", std::ssize(frames), frames.data());
    tensors.add_bytes(kStateName, state_bytes, state.data());
    tensors.add_layers(cache, shape, contents, Direction::kStore);
    return tensors;
  };
  // The header is checked in full before it can make the cache take any memory.
  check_entries(header, tensors_of(nullptr).in_file_order().entries);
  std::optional<int64_t> first_edited;
  if (header.metadata.contains("edited_from"))
    first_edited = count_field(header, "edited_from", length);

  state.resize(state_bytes);
  Sequence sequence = handle.sequence();
  const auto lock = cache.enter();
  core::Contents& contents = core::state_of(sequence).contents();
  take_slots(cache, contents, shape);
  const SnapshotTensors tensors = tensors_of(&contents);
  read_entries(file, header, tensors.in_file_order().places);
  check_positions(runs, length);
  contents.tokens.frames() = {cache.layout(), frames, cache.storage().heap()};
  contents.history = {core::PositionMap(std::move(runs)), first_edited};
  for (int layer = 0; layer < std::ssize(cache.layout().layers); ++layer) {
    if (!shape.has_importance)
      core::zero_importance(cache.storage(), contents.tokens, layer, {0, length});
    core::refresh_anchors(cache.storage(), contents.tokens, layer, {0, length}, length);
  }
  contents.recount(cache.storage());
  cache.settle_memory();
  return sequence;
}

SnapshotInfo read_info(const std::string& path, bool verify) {
  const File file = open_snapshot(path);
  Header header = read_header(file);
  const int64_t length = count_field(header, "length", kMaxTokens);
  SnapshotInfo info{file.size(), header.metadata};
  if (!verify) std::erase_if(header.entries, [](auto& entry) { return entry.name != "tokens"; });
  std::vector<TensorPlace> places(header.entries.size());
  const SlotRun all_tokens{0, length};
  if (const Entry* const tokens = find_entry(header, "tokens")) {
    check_entries({.entries = {*tokens}}, {{"tokens", kInt64, {length}}});
    info.tokens.emplace(length);
    places[tokens - header.entries.data()] = {
        .data = reinterpret_cast<std::byte*>(info.tokens->data()),
        .slot_bytes = sizeof(int64_t),
        .runs = {&all_tokens, 1}};
  }
  read_entries(file, header, places);
  return info;
}

}  // namespace

void save_snapshot(const Sequence& sequence, const std::string& path,
                   const SnapshotExtras& extras) {
  naming_file("save", path, [&] { write_snapshot(core::state_of(sequence), path, extras); });
}

Sequence load_snapshot(Cache& cache, const std::string& path, std::string& state) {
  return naming_file("load", path, [&] { return read_snapshot(cache, path, state); });
}

}  // namespace kvx::persist

namespace kvx {

void Sequence::save(const std::string& path, std::optional<TokenIds> tokens,
                    const Metadata& metadata) const {
  persist::save_snapshot(*this, path, {tokens, metadata, state_->cache().layout().model_id});
}

Sequence Cache::load(const std::string& path) {
  std::string unused;
  return persist::load_snapshot(*this, path, unused);
}

SnapshotInfo inspect_snapshot(const std::string& path, bool verify) {
  return persist::naming_file("inspect", path, [&] { return persist::read_info(path, verify); });
}

}  // namespace kvx
