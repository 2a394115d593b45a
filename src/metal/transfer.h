// The launches that store and gather rows.
#pragma once

#include <span>
#include <vector>

#include "metal/staging.h"

namespace kvx::metal {

// Where some tokens are, in the planes and in the tensors that they come from or go to.
class Places {
 public:
  void add(const TransferJob& job);
  // Says that the latest tokens come from these rows of their tensors.
  void set_sources(std::span<const int32_t> rows);
  int32_t size() const { return static_cast<int32_t>(places_.size()); }
  Binding upload(Staging& staging) const;

 private:
  std::vector<TokenPlace> places_;  // whose `frame_at` counts from the first frame
  std::vector<uint8_t> frames_;
};

// The tensors of a transfer, for the keys and then the values. One that is not given is left out.
struct TransferOperands {
  Operand rows[2];
  Operand scales[2];

  bool use_callers_memory() const;
};

// See Staging::input for `copy_limit`.
TransferOperands stage_inputs(Staging& staging, const TransferJob& job, int64_t copy_limit);
TransferOperands stage_outputs(Staging& staging, const TransferJob& job);
// Describes the planes of exact copies as the tensors from which the job's centred rows come.
TransferOperands copies_as_inputs(Staging& staging, const TransferJob& job,
                                  const LayerPlanes& copies);

// Returns a launch for the keys and one for the values. `places` has the job's tokens.
std::vector<Launch> transfer_launches(Staging& staging, const TransferJob& job, Direction direction,
                                      const TransferOperands& operands, const Binding& places);

// The stores that a Stream is holding, as attention's own launches would make them.
struct HeldStores {
  void* key_plane = nullptr;  // It tells the layer.
  TransferOperands new_tokens = {};
  Binding places = {};
  Binding copy_places = {};
  int32_t tokens = 0;
  int32_t copies = 0;
  int64_t most_count = 0;  // of the tokens of one sequence
  // The cohorts that those tokens complete.
  TransferOperands cohort_sources = {};
  Places cohorts = {};
};

}  // namespace kvx::metal
