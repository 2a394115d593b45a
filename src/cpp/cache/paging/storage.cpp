#include "cache/paging/storage.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <system_error>

#include "backend/devices.h"
#include "backend/limits.h"
#include "backend/planes.h"
#include "base/file.h"
#include "base/host_tensor.h"
#include "base/message.h"

namespace kvx::core {
namespace {

// Free blocks keep their pages up to this much plus 1/32 of the used bytes, so that steady churn
// (beams, drafts) causes no page faults.
constexpr int64_t kIdleAllowance = 8 << 20;
// A holder's entry in its table, which has room for about as many again.
constexpr int64_t kTableEntryBytes = 2 * sizeof(int32_t);
// An allocation of a few hundred bytes can keep a whole page from going back to the system.
constexpr int64_t kPinnedPerLiveByte = 8;

// The result is absolute, so that a later change of the working folder does not move it.
std::string checked_spill_dir(const std::string& folder) {
  try {
    if (folder.empty()) throw std::system_error(ENOENT, std::generic_category());
    File::nameless(folder);
  } catch (const std::system_error& error) {
    fail("Cache: spill_dir is '", folder, "', where no file can be made: ", error.code().message(),
         ". Name a folder that you may write to.");
  }
  char absolute[PATH_MAX];
  return realpath(folder.c_str(), absolute) ? absolute : folder;
}

// Returns a folder, an empty string for the host's memory, or nothing if layers may not spill.
std::optional<std::string> spill_place(const CacheOptions& options, const Device& device) {
  if (options.spill_to_host) {
    if (options.spill_dir) fail("Cache: spill_to_host is set, but so is spill_dir. Choose one.");
    if (device.shares_host_memory()) {
      fail("Cache: spill_to_host is set, but only a CUDA cache has other memory. Use spill_dir.");
    }
    return "";
  }
  if (!options.spill_dir) return std::nullopt;
  return checked_spill_dir(*options.spill_dir);
}

// Makes the tensor keep `loan` alive, beside its memory.
void attach_loan(Tensor& tensor, const std::shared_ptr<const void>& loan) {
  if (!tensor.owner) return;
  using Owners = std::pair<std::shared_ptr<const void>, std::shared_ptr<const void>>;
  const auto both = std::make_shared<Owners>(tensor.owner, loan);
  tensor.owner = std::shared_ptr<const void>(both, tensor.owner.get());
}

}  // namespace

MemoryUse& MemoryUse::operator+=(const MemoryUse& other) {
  used += other.used;
  idle += other.idle;
  bookkeeping += other.bookkeeping;
  free_entries += other.free_entries;
  workspace += other.workspace;
  freed_heap += other.freed_heap;
  return *this;
}

Storage::Storage(const Layout& layout, const CacheOptions& options, KVCacheManager* main)
    : layout_(layout),
      device_(get_device(parse_device(options.device))),
      manager_(device_.make_manager()),
      memory_limit_(options.memory_limit),
      spill_dir_(spill_place(options, device_)),
      hard_limit_(std::min(memory_limit_.value_or(INT64_MAX), manager_->memory_size())),
      soft_limit_(memory_limit_ ? hard_limit_ : manager_->fast_memory_size() / 2),
      blocks_(layout.layer_groups.size()),
      spilled_block_bytes_(blocks_.size()),
      promised_blocks_(blocks_.size()),
      loans_(blocks_.size()) {
  if (layout.has_sketches() && !manager_->supports_sketches()) {
    fail("Cache: the anchor 'sketch' runs only on the CPU so far, but device is '", options.device,
         "'. Use device='cpu', or the anchor 'quest'.");
  }
  int64_t least_bytes = 0;
  for (const LayerLayout& layer : layout.layers) {
    if (std::string reason; !manager_->supports(layer, reason)) fail("Cache: ", reason);
  }
  for (const LayerGroup& layer_group : layout.layer_groups) least_bytes += layer_group.block_bytes;
  if (memory_limit_ && *memory_limit_ < 0) {
    fail("Cache: memory_limit is ", *memory_limit_, " but must be 0 or more bytes.");
  }
  if (memory_limit_ && !spill_dir_ && *memory_limit_ < least_bytes) {
    fail("Cache: memory_limit is ", *memory_limit_, " bytes, but one block of ", layout.block_size,
         " tokens takes ", least_bytes,
         ". Raise the limit, lower block_size, or give a spill_dir.");
  }
  if (options.metal_queue && !manager_->use_queue(options.metal_queue)) {
    fail("Cache: metal_queue is given, but device is '", options.device, "'. Use 'metal'.");
  }
  if (main) manager_->join(*main);
  manager_->resize(layout);
}

double Storage::bytes_of(std::span<const int64_t> counts) const {
  double bytes = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes += 1.0 * counts[layer_group] * block_bytes(layer_group);
  return bytes;
}

int64_t Storage::available_bytes() const {
  int64_t bytes = hard_limit_;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    bytes -= (blocks.used() - blocks.evictable()) * block_bytes_in_memory(layer_group);
  }
  return std::max<int64_t>(bytes, 0);
}

std::optional<int64_t> Storage::available_tokens() const {
  if (!memory_limit_ || can_spill()) return std::nullopt;
  int64_t bytes_of_block = 0;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group)
    bytes_of_block += block_bytes(layer_group);
  return std::min(available_bytes() / bytes_of_block, kMaxBlocks) * layout_.block_size;
}

CacheFullError Storage::shortage(const std::string& message,
                                 std::span<const int64_t> counts) const {
  // Cache::reserve may ask for more bytes than an integer holds.
  constexpr double kMostBytes = 0x1p62;
  CacheFullError error(message);
  error.needed_bytes = static_cast<int64_t>(std::min(bytes_of(counts), kMostBytes));
  return error;
}

int64_t Storage::bookkeeping_bytes() const {
  int64_t bytes = heap_.live_bytes();
  for (const BlockAllocator& blocks : blocks_)
    bytes +=
        blocks.used() * BlockAllocator::kEntryBytes + blocks.table_entries() * kTableEntryBytes;
  // What has been freed between the small allocations of living sequences and prefixes shares their
  // pages. Only new bookkeeping can use it, so it counts until most of those are gone too.
  const int64_t freed_bytes = std::max<int64_t>(settled_bookkeeping_ - bytes, 0);
  return bytes + std::min(freed_bytes, kPinnedPerLiveByte * heap_.live_bytes());
}

void Storage::settle_bookkeeping(int64_t other_bytes) noexcept {
  // Those lists come from the same heap: they fill its gaps as they grow, and leave gaps as they
  // go.
  settled_bookkeeping_ += settled_other_bytes_ - other_bytes;
  settled_other_bytes_ = other_bytes;
  settled_bookkeeping_ = bookkeeping_bytes();
}

// Returns the bytes of the blocks in memory once the layer groups use this many more blocks.
double Storage::memory_with(std::span<const int64_t> counts) const {
  double bytes = static_cast<double>(state_bytes());
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const double blocks = 1.0 * blocks_[layer_group].used() + counts[layer_group];
    bytes += blocks * block_bytes_in_memory(layer_group);
  }
  return bytes;
}

bool Storage::lacks_blocks(int layer_group, int64_t count) const {
  return count > blocks_[layer_group].capacity() - blocks_[layer_group].used();
}

bool Storage::evict_for(std::span<const int64_t> counts) {
  if (!spill_dir_ && bytes_of(counts) > hard_limit_) return true;  // evicting would not help
  // Once layers are in files, evicting is also better than making those files longer.
  const auto files_must_grow = [&] {
    for (int layer_group = 0; has_spilled() && layer_group < layer_groups(); ++layer_group) {
      if (lacks_blocks(layer_group, counts[layer_group])) return true;
    }
    return false;
  };
  while (memory_with(counts) > soft_limit_ || files_must_grow()) {
    if (!evict()) break;
  }
  return memory_with(counts) <= soft_limit_;
}

bool Storage::has_room_for(std::span<const int64_t> counts) {
  if (has_spilled()) return false;
  // Planes that grow without a wait are all held twice for a moment.
  constexpr int64_t kMostDoubledBytes = 256 << 20;
  for (int group = 0; manager_->pays_for_free_blocks() && group < std::ssize(counts); ++group) {
    const int64_t capacity = blocks_[group].capacity();
    const bool grows = blocks_[group].used() + counts[group] > capacity;
    if (grows && capacity * block_bytes(group) > kMostDoubledBytes) return false;
  }
  evict_for(counts);
  // Layers also spill after a call, for the sake of exact copies and bookkeeping.
  return memory_with(counts) <= (can_spill() ? soft_limit_ / 2 : hard_limit_);
}

// Runs `action`, and gives its errors the operation's name and the type CacheFullError.
template <class Action>
void Storage::with_named_errors(const char* operation, const Action& action) {
  try {
    action();
  } catch (const CacheFullError& error) {
    fail<CacheFullError>(operation, ": ", error.what());
  } catch (const std::system_error& error) {
    fail<CacheFullError>(operation, ": the cache holds ", bytes_text(stats().used_bytes),
                         " and cannot grow in spill_dir '", spill_dir_.value_or(""),
                         "': ", error.code().message(), ". ",
                         error.code().value() == EMFILE
                             ? "Each spilled layer keeps up to 6 files open: raise ulimit -n."
                             : "Make room there, free a sequence, or use a smaller format.");
  }
}

void Storage::make_room(const char* operation, std::span<const int64_t> counts) {
  manager_->check_ready();
  if (std::ranges::max(counts) <= 0) return;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    if (counts[layer_group] > kMaxBlocks - blocks_[layer_group].used()) refuse(operation, counts);
  }
  evict_for(counts);
  if (!can_spill() && memory_with(counts) > hard_limit_) refuse(operation, counts);
  try {
    while (has_more_to_spill() && memory_with(counts) > soft_limit_) {
      with_named_errors(operation, [this] { spill_next_layer(); });
    }
    for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
      if (lacks_blocks(layer_group, counts[layer_group]))
        grow_or_evict(operation, layer_group, counts[layer_group]);
    }
  } catch (const CacheFullError& error) {
    throw shortage(error.what(), counts);
  }
}

void Storage::promise(int64_t count) noexcept {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    int64_t& promised = promised_blocks_[layer_group];
    promised = std::max(promised, blocks_[layer_group].used() + count);
  }
}

void Storage::grow_or_evict(const char* operation, int layer_group, int64_t count) {
  try {
    with_named_errors(operation, [&] { grow(layer_group, blocks_[layer_group].used() + count); });
  } catch (const CacheFullError&) {
    while (lacks_blocks(layer_group, count)) {
      if (evict()) continue;
      if (has_spilled() && stats().used_blocks == 0) clear();  // this frees the disk
      throw;
    }
  }
}

// Spills the layers from the last to the first, and then once more for their summaries.
void Storage::spill_next_layer() {
  const int layers = static_cast<int>(layout_.layers.size());
  const int index = layers - 1 - spills_ % layers;
  const LayerLayout& layer = layout_.layers[index];
  const int64_t block_size = layout_.block_size;
  ++generation_;
  manager_->spill(index, *spill_dir_, blocks_[layer.layer_group].extent() * block_size);
  int64_t& spilled_bytes = spilled_block_bytes_[layer.layer_group];
  if (spills_ < layers) {
    spilled_bytes += layer.slot_bytes() * block_size;
  } else {
    spilled_bytes += layer.importance_bytes() * block_size + layer.summaries.block_bytes;
  }
  ++spills_;
  spilling_process_ = {};
}

bool Storage::is_in_memory(int layer, int plane) const {
  const int layers = static_cast<int>(layout_.layers.size());
  const int earlier_spills = layers - 1 - layer + (plane < kPlanes ? 0 : layers);
  return spills_ <= earlier_spills;
}

void Storage::spill_all(const char* operation) {
  while (stats().used_blocks > 0 && has_more_to_spill()) {
    with_named_errors(operation, [this] { spill_next_layer(); });
  }
}

bool Storage::try_to_spill() noexcept {
  if (!has_more_to_spill() || memory_use().used == 0) return false;
  try {
    manager_->check_ready();
    spill_next_layer();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

void Storage::check_process() const {
  if (!is_inherited()) return;
  fail<DeviceError>(
      "this cache spilled to files before the process was forked, and they are the",
      " parent's. Call cache.clear() here, or pass a sequence on with save and load.");
}

void Storage::grow(int layer_group, int64_t needed) {
  const int64_t most =
      spill_dir_ ? kMaxBlocks : std::min(hard_limit_ / block_bytes(layer_group), kMaxBlocks);
  const int64_t capacity = blocks_[layer_group].capacity();
  int64_t spare = manager_->spare_blocks(capacity);
  // Unlike address space, spare room in a file is taken at once.
  if (spilled_block_bytes_[layer_group])
    spare = std::min(spare, std::max<int64_t>(capacity / 8, 16));
  spare = std::clamp(capacity + spare, needed, std::max(most, needed)) - needed;
  // Where even address space is short, this asks for less and less to spare.
  for (;; spare /= 4) {
    try {
      resize(layer_group, needed + spare);
      return;
    } catch (const DeviceError&) {
      throw;
    } catch (const std::runtime_error&) {
      if (spare > 0) continue;
      // Some files may have grown already, and going back frees the disk.
      if (spilled_block_bytes_[layer_group]) resize(layer_group, std::max<int64_t>(capacity, 1));
      throw;
    }
  }
}

void Storage::resize(int layer_group, int64_t count) {
  ++generation_;
  BlockAllocator& blocks = blocks_[layer_group];
  const int64_t slots = count * layout_.block_size;
  const int64_t live_slots = blocks.extent() * layout_.block_size;
  for (const int layer : layout_.layer_groups[layer_group].layers) {
    if (blocks.capacity() == 0) {
      manager_->alloc(layer, slots);
    } else {
      manager_->realloc(layer, slots, live_slots);
    }
  }
  blocks.reserve(count);
  blocks.grow(count);
  // A plane that was exported has grown by a copy, which wrote the clean blocks too.
  blocks.for_inner_clean_runs([this, layer_group](int64_t first, int64_t clean) {
    for (const int layer : layout_.layer_groups[layer_group].layers) discard(layer, first, clean);
  });
}

void Storage::refuse(const char* operation, std::span<const int64_t> counts) const {
  const std::string cause =
      memory_limit_ == hard_limit_
          ? text("memory_limit is ", bytes_text(hard_limit_), ". Raise it, free")
          : text("the device has room for ", bytes_text(hard_limit_), ". Free");
  const std::string message =
      text(operation, ": the cache holds ", bytes_text(stats().used_bytes), " and needs ",
           bytes_text(bytes_of(counts)), " more, but ", cause, " or truncate a sequence, ",
           spill_dir_ ? "" : "give a spill_dir, ", "or use a smaller format.");
  CacheFullError error = shortage(message, counts);
  if (memory_limit_ && !can_spill()) error.available_bytes = available_bytes();
  throw error;
}

void Storage::populate(int layer_group, int64_t first_block, int64_t count) noexcept {
  const int64_t size = layout_.block_size;
  manager_->populate(layout_.layer_groups[layer_group].layers, first_block * size, count * size);
}

void Storage::move(int layer_group, std::span<const SlotMove> moves,
                   const Frames* frames) noexcept {
  move_layers(layout_.layer_groups[layer_group].layers, moves, frames);
}

void Storage::move_layers(std::span<const int> layers, std::span<const SlotMove> moves,
                          const Frames* frames) noexcept {
  if (moves.empty()) return;
  manager_->move(layers, moves);
  for (size_t i = 0; layout_.cohort_tokens > 0 && i < layers.size(); ++i) {
    const int layer = layers[i];
    if (layout_.layers[layer].is_centred())
      manager_->move_centred(layer, moves, frames ? (*frames)[layer] : Frame{});
  }
}

void Storage::trim() noexcept {
  const Stats now = stats();
  if (has_spilled() && now.used_bytes == 0 && std::ranges::any_of(blocks_, &BlockAllocator::idle)) {
    clear();  // the files go, and the next tokens start in memory
    return;
  }
  const int64_t in_memory = now.used_bytes - now.spilled_bytes;
  const int64_t idle_bytes = now.resident_bytes - in_memory;
  if (idle_bytes > kIdleAllowance + in_memory / 32 || now.resident_bytes > hard_limit_)
    discard_idle();
}

void Storage::release_unused() noexcept {
  if (stats().used_blocks > 0) {
    discard_idle();
  } else {
    clear();
  }
  manager_->release_workspace();
  std::ranges::fill(promised_blocks_, 0);
}

void Storage::discard(int layer, int64_t first_block, int64_t count) noexcept {
  manager_->discard(layer, first_block * layout_.block_size, count * layout_.block_size);
}

void Storage::discard_idle() noexcept {
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    blocks_[layer_group].drain_idle([this, layer_group](int64_t first, int64_t count) {
      for (const int layer : layout_.layer_groups[layer_group].layers) discard(layer, first, count);
    });
  }
}

void Storage::rearrange(int layer_group, std::span<const SlotMove> moves,
                        BlockAllocator blocks) noexcept {
  const int64_t old_capacity = blocks_[layer_group].capacity();
  if (!moves.empty()) ++generation_;
  blocks_[layer_group] = std::move(blocks);
  const BlockAllocator& now = blocks_[layer_group];
  // The moves take fresh pages, so each layer gives its old ones back before the next one's turn.
  for (const int layer : layout_.layer_groups[layer_group].layers) {
    move_layers({&layer, 1}, moves, nullptr);
    now.for_inner_clean_runs(
        [this, layer](int64_t first, int64_t count) { discard(layer, first, count); });
    discard(layer, now.known(), old_capacity - now.known());
  }
  fit_planes(layer_group);
}

void Storage::fit_planes(int layer_group) noexcept {
  const int64_t capacity = blocks_[layer_group].capacity();
  if (free_block_bytes(layer_group) == 0 || capacity == 0 || is_inherited()) return;
  try {
    resize(layer_group, capacity);
  } catch (const std::exception&) {
    // Some planes only stay larger than they have to be.
  }
}

void Storage::clear() noexcept {
  ++generation_;
  manager_->clear();
  for (BlockAllocator& blocks : blocks_) blocks = {};
  for (std::weak_ptr<const void>& loan : loans_) loan.reset();
  spills_ = 0;
  std::ranges::fill(spilled_block_bytes_, 0);
  std::ranges::fill(promised_blocks_, 0);
}

// An exported plane can only grow by a copy, which would double its memory while the export lives.
void Storage::reserve_addresses(int layer) const {
  const int layer_group = layout_.layers[layer].layer_group;
  const int64_t block_size = layout_.block_size;
  // The group's layers that are in memory share the limit, and so they share the addresses.
  const int64_t bytes = block_bytes_in_memory(layer_group);
  if (bytes == 0) return;
  const int64_t blocks = std::min(hard_limit_ / bytes, kMaxBlocks);
  manager_->reserve_addresses(layer, blocks * block_size,
                              blocks_[layer_group].known() * block_size);
}

Buffers Storage::buffers(int layer) const {
  manager_->synchronize();
  if (memory_limit_) reserve_addresses(layer);
  const int64_t blocks = blocks_[layout_.layers[layer].layer_group].capacity();
  return manager_->buffers(layer, blocks * layout_.block_size);
}

Buffers Storage::lend_planes(int layer) {
  std::weak_ptr<const void>& known_loan = loans_[layout_.layers[layer].layer_group];
  std::shared_ptr<const void> loan = known_loan.lock();
  if (!loan) loan = std::make_shared<char>();
  known_loan = loan;
  Buffers lent = buffers(layer);
  for (Planes* planes : {&lent.keys, &lent.values}) {
    attach_loan(planes->codes, loan);
    if (planes->scales) attach_loan(*planes->scales, loan);
  }
  return lent;
}

std::optional<Tensor> Storage::copy_if_in_planes(int layer, const Tensor& tensor) const {
  std::optional<Tensor> view;
  if (has_buffer_handles(tensor.device)) {
    view = host_view(tensor);
    if (!view) return std::nullopt;  // such a device's planes can all be viewed
  }
  const Tensor& memory = view ? *view : tensor;
  const int64_t blocks = blocks_[layout_.layers[layer].layer_group].capacity();
  const LayerPlanes planes = manager_->planes(layer);
  for (const StoredRows* stored : {&planes.keys, &planes.values}) {
    if (may_overlap(memory, stored->codes, blocks * stored->block_stride) ||
        may_overlap(memory, stored->scales, blocks * stored->scale_block_stride * sizeof(float))) {
      manager_->synchronize();
      return copy_to(memory, memory.device);
    }
  }
  return std::nullopt;
}

Stats Storage::stats() const {
  Stats stats;
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    stats.used_bytes += blocks.used() * block_bytes(layer_group);
    stats.spilled_bytes += blocks.used() * spilled_block_bytes_[layer_group];
    stats.resident_bytes += (blocks.used() + blocks.idle()) * block_bytes_in_memory(layer_group);
    stats.reserved_bytes += blocks.capacity() * block_bytes(layer_group);
    stats.used_blocks += blocks.used();
    stats.free_blocks += blocks.capacity() - blocks.used();
  }
  return stats;
}

MemoryUse Storage::memory_use() const {
  MemoryUse use{.used = state_bytes(),
                .bookkeeping = bookkeeping_bytes(),
                .workspace = manager_->workspace_bytes(),
                .freed_heap = heap_.freed_bytes()};
  for (int layer_group = 0; layer_group < layer_groups(); ++layer_group) {
    const BlockAllocator& blocks = blocks_[layer_group];
    use.used += blocks.used() * block_bytes_in_memory(layer_group);
    use.idle += blocks.idle() * block_bytes_in_memory(layer_group);
    use.free_entries += (blocks.known() - blocks.used()) * BlockAllocator::kEntryBytes;
  }
  return use;
}

}  // namespace kvx::core
