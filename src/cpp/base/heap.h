// Keeping the system's allocator from holding on to memory that has been freed.
#pragma once

#include <cstdint>
#include <memory>

namespace kvx {

// Returns uninitialized memory that is aligned to 64 bytes. A large block goes back to the system
// with its last owner, whereas the allocator would keep it. Throws std::bad_alloc.
std::shared_ptr<void> allocate_bytes(int64_t bytes);

// Has the allocator give its free pages back to the system, where it does not by itself.
void return_free_heap() noexcept;

}  // namespace kvx
