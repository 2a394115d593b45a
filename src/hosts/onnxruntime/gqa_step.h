// The checked inputs of one run of GroupQueryAttention.
#pragma once

#include <optional>
#include <vector>

#include "hosts/onnxruntime/call.h"
#include "hosts/onnxruntime/gqa_settings.h"
#include "hosts/onnxruntime/rotary.h"

namespace kvx::ort::gqa {

// What a step does to one sequence. Tokens are counted from its start, evicted ones included.
struct Growth {
  // The queries stand at the tokens from `start` on.
  int64_t start;
  int64_t queries;
  // The past has `kept` tokens, and `added` follow. Those beyond `length` are padding.
  int64_t kept;
  int64_t added;
  int64_t length;
};

class Step {
 public:
  // Throws if any input is bad, so that nothing has been written by then.
  Step(const Call& call, const Settings& settings);

  // The rotary position of each of a sequence's queries, which is also that of its new key.
  std::span<const int64_t> positions_of(int64_t sequence) const;

  // These five are row views. A node that reads another layer's cache has no new keys or values.
  Tensor q;
  Tensor k;
  Tensor v;
  std::optional<Tensor> past_key;
  std::optional<Tensor> past_value;
  std::optional<Tensor> bias;
  std::optional<Tensor> sink_logits;
  std::optional<Rotary> rotary;
  int64_t present_capacity;
  std::vector<Growth> sequences;

 private:
  void read_new_rows(const Call& call, const Settings& settings);
  void read_past(const Call& call, const Settings& settings);
  void read_lengths(const Call& call, const Settings& settings);
  void check_room(const Settings& settings, int64_t sequence) const;
  void read_bias(const Call& call);
  void read_sink_logits(const Call& call, const Settings& settings);
  void read_positions(const Call& call);

  int64_t past_capacity_ = 0;
  // In a first prompt, every sequence starts at 0, and the shorter ones are padded on the right.
  bool is_first_prompt_ = false;
  std::vector<int64_t> positions_;
};

}  // namespace kvx::ort::gqa
