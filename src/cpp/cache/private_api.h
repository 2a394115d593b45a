// What the bindings and the C ABI need of a cache beyond kvx/cache.h. None of it is public.
#pragma once

#include "backend/layout.h"
#include "backend/no_wait.h"
#include "kvx/cache.h"

namespace kvx::core {

// These take no lock, as a cache's device and layout never change.
DLDevice device_of(const Cache& cache);
DLDevice device_of(const Sequence& sequence);
DLDevice device_of(const Batch& batch);
const Layout& layout_of(const Cache& cache);
const Layout& layout_of(const Sequence& sequence);
const Layout& layout_of(const Batch& batch);

// An adapter cannot choose when its framework forks, so this works while layers differ in length.
Sequence fork_in_mid_step(const Sequence& sequence);
// Nor can it choose how far that rolls back. While a checkpoint is on, the windows keep all that
// going back to the present length needs, even past max_rollback.
void set_checkpoint(Sequence& sequence, bool on);
// Says which RoPE positions the model gives the next tokens, which a shift goes by. They may jump
// ahead, but never go back.
void place_next_tokens(Sequence& sequence, std::span<const int64_t> positions);
// If it leaves a prompt's attention to its framework, kv4 still needs the queries for its balance.
void note_queries(const Batch& batch, int64_t layer, const Tensor& q);

// Latent attention stores its latents as the keys, and their rotated part as the values. So it
// reads those for a mask to add, and then weighs the keys.
bool can_attend_to_latents(const Cache& cache);
Tensor read_values(const Sequence& sequence, int64_t layer, int64_t start, DType dtype);
Tensor attend_to_latents(const Batch& batch, int64_t layer, const Tensor& q, const Tensor& mask,
                         double scale);
// An adapter's users share a cache, so it replaces one that a GPU has failed.
bool has_lost_tokens(const Cache& cache);

// What a ScopedMetalCommands holds. C has no scopes, and keeps this for its thread instead.
std::shared_ptr<const CommandHost> borrow_metal_commands(void* command_buffer, void* encoder);

}  // namespace kvx::core
