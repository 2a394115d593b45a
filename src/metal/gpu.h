// Metal's GPU, its buffers and its pipelines. Only this file's and commands.h's sources call Metal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/fork_safe_mutex.h"

namespace kvx::metal {

// One reference to an Objective-C object. get() is its handle.
using Object = std::shared_ptr<void>;

// Takes over one reference, or takes a further one. Both give null for null.
Object adopt(void* object);
Object retain(void* object);
// Counts all references, also those of other libraries and of Metal itself.
int64_t reference_count(void* object);
// What an NSError says. It may be null.
std::string error_text(void* error);

struct Gpu {
  Object device;
  std::string name;
  int64_t max_buffer_bytes;
  int64_t working_set_bytes;
  ForkDetector fork_detector = {};
};

// Returns null if there is no GPU that shares the host's memory. The rest of this file needs one.
const Gpu* find_gpu();
// Throws DeviceError in a child of the process that found the GPU.
void check_not_forked();

// Throws CacheFullError if the GPU cannot have so large a buffer.
void check_buffer_size(int64_t bytes);
// Returns a buffer that the host shares, or throws CacheFullError.
Object make_buffer(int64_t bytes);
// Like make_buffer, but over the host's own `pages`, which `owner` keeps mapped. The buffer holds
// that for as long as anyone holds the buffer.
Object wrap_pages(std::byte* pages, int64_t bytes, std::shared_ptr<const void> owner);
// Returns the host's address of a buffer, or null for a private one.
std::byte* contents(void* buffer);
int64_t buffer_bytes(void* buffer);

// Both compilation steps throw DeviceError.
Object compile_library(const std::string& source);
// `options` are the values of the function constants, in the order of their indices.
Object make_pipeline(const Object& library, const char* kernel, std::span<const bool> options,
                     int threads);

}  // namespace kvx::metal
