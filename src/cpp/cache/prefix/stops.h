// Prefixes for models that need more than whole blocks to go on. The adapters use these.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "kvx/cache.h"

namespace kvx::core {

// Bytes that only the caller understands, such as a model's recurrent states.
using State = std::shared_ptr<const std::string>;

struct PublishOptions {
  // If it has any, windows are kept only for the prefixes of these lengths.
  std::span<const int64_t> window_ends = {};
  // Kept as a stop after the last token, if there is a whole block before it, and room.
  State state = {};
};

struct ResumeOptions {
  bool takes_stops = true;
  bool needs_stop = false;
  // Ranges of tokens, in order, of which a prefix must have all or none.
  std::span<const std::pair<int64_t, int64_t>> unsplit = {};
};

void publish_with(const Sequence& sequence, TokenIds tokens, std::string_view salt,
                  const PublishOptions& options);
// Like Cache::match, and sets `state` if the prefix ends in a stop. The sequence lacks a stop's
// tokens past the last whole block.
Sequence resume(Cache& cache, TokenIds tokens, std::string_view salt, const ResumeOptions& options,
                State& state);
// How many first tokens an earlier prompt had too, in whole blocks, whether or not they are usable.
int64_t known_length(Cache& cache, TokenIds tokens, std::string_view salt);
// See PrefixIndex::forget. Sequences keep the tokens that they have.
void forget_prefixes(Cache& cache, std::optional<std::string_view> salt,
                     std::string_view separator);

}  // namespace kvx::core
