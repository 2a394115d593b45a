#pragma once

#include <vector>

#include "cache/edit/row_reader.h"
#include "cache/paging/pager.h"

namespace kvx::core {

// A caller's tensors in one step. Any may be null.
struct StepTensors {
  const Tensor* q = nullptr;
  const Tensor* k = nullptr;
  const Tensor* v = nullptr;
  bool is_packed = false;  // If not, all segments have all the tokens of each.
};

// A centred layer's part in an append or an attend, for one sequence at a time. Its segment
// describes the layer as it will be after the call.
class CentringStep {
 public:
  CentringStep(Storage& storage, Pager& pager, ExactStore& exact)
      : storage_(storage), pager_(pager), exact_(exact) {}

  // Notes the queries, and fixes the frame if the new tokens reach kFrameTokens. An append followed
  // by an attend ends with the frame of one call that does both, if the tokens have exact copies.
  // It leaves the sequence whole, whether or not the step then succeeds.
  void prepare(const char* operation, Contents& contents, int layer, const Segment& segment,
               const StepTensors& tensors);
  // Comes after the new tokens and their copies are stored. If they complete a cohort whose earlier
  // members have copies, it stores the whole cohort again, with a centre of its own.
  void complete_cohort(Contents& contents, int layer, int64_t new_length);
  // The same for a step that a plan has run, in which the layer grew from `old_length`.
  void complete_cohort_late(const char* operation, Contents& contents, int layer,
                            int64_t old_length);
  void release_memory() noexcept { cohort_rows_ = {}; }

 private:
  RowReader reader(const Contents& contents, int layer) const {
    return {storage_, exact_, contents, layer};
  }
  const LayerLayout& layout_of(int layer) const { return storage_.layout().layers[layer]; }
  TokenRange cohort_to_complete(const Contents& contents, int layer, int64_t new_length) const;
  void prepare_cohort(const char* operation, Contents& contents, int layer, TokenRange cohort);
  QueryPowers with_queries(const Contents& contents, int layer, const Segment& segment,
                           const StepTensors& tensors) const;
  void fix_frame(const char* operation, Contents& contents, int layer, const Segment& segment,
                 const StepTensors& tensors, QueryPowers powers);
  void encode_again(const Contents& contents, int layer, TokenRange tokens, const Codes& rows);
  void append_floats(const Tensor& tensor, int64_t batch, TokenRange tokens,
                     std::vector<float>& floats) const;
  void store_from_copies(const Contents& contents, int layer, TokenRange cohort);
  void store_centred(const Contents& contents, int layer, TokenRange tokens, const Codes& rows);

  Storage& storage_;
  Pager& pager_;
  ExactStore& exact_;
  Codes cohort_rows_;  // kept between calls, so that a steady step allocates nothing
};

}  // namespace kvx::core
