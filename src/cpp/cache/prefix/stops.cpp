#include "cache/prefix/stops.h"

#include "cache/handles.h"

namespace kvx::core {

void publish_with(const Sequence& sequence, TokenIds tokens, std::string_view salt,
                  const PublishOptions& options) {
  SequenceState& state = state_of(sequence);
  const auto lock = state.enter("publish");
  check_publishable(state.contents(), tokens);
  state.cache().prefixes().publish(state.contents(), tokens, salt, options);
  state.cache().settle_memory();
}

Sequence resume(Cache& handle, TokenIds tokens, std::string_view salt, const ResumeOptions& options,
                State& state) {
  CacheState& cache = cache_of(handle);
  Sequence sequence = handle.sequence();
  const auto lock = cache.enter();
  // This gives back the pages that were readied for chunks which then did not come.
  cache.storage().trim();
  if (std::optional<Contents> found = cache.prefixes().resume(tokens, salt, options, state)) {
    cache.share(*found);
    Contents& contents = state_of(sequence).contents();
    contents = std::move(*found);
    cache.admit(contents);
  } else {
    cache.settle_memory();
  }
  return sequence;
}

int64_t known_length(Cache& handle, TokenIds tokens, std::string_view salt) {
  CacheState& cache = cache_of(handle);
  const auto lock = cache.enter();
  return cache.prefixes().find(tokens, salt).blocks() * cache.layout().block_size;
}

void forget_prefixes(Cache& handle, std::optional<std::string_view> salt,
                     std::string_view separator) {
  CacheState& cache = cache_of(handle);
  const auto lock = cache.enter();
  cache.prefixes().forget(salt, separator);
  cache.storage().trim();
  cache.settle_memory();
}

}  // namespace kvx::core
