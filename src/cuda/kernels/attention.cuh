// Attention over one task, one KV head and one slice of the values. It leaves a partial result for
// each row, which finish.cuh merges. In decoding, a block's warps share their rows and split the
// tokens; in prefill, they share the tokens and split the rows.
#pragma once

#include "cuda/kernels/pipeline.cuh"

namespace kvx::cuda {

template <int Groups, int Tiles, bool SplitsRows, int Slabs>
class Attention {
 public:
  KVX_INLINE explicit Attention(const AttendArguments& job)
      : job_(job),
        task_(job.tasks[blockIdx.x]),
        segment_(job.tables.segments[task_.segment]),
        view_(job, segment_),
        rows_(static_cast<int>(lesser<int64_t>(view_.rows() - task_.first_row, job.unit_rows))) {}

  KVX_INLINE void run() {
    if (rows_ <= 0) return;
    const Stretch stretch = task_stretch();
    Pipeline<kTokens> pipeline(job_, stretch, stages());
    start(stretch);
    const bool has_rows = first_row() < rows_;
    for (int left = stretch.end - stretch.begin; left > 0; left -= kTokens) {
      float products[Groups][Tiles][4] = {}, weights[Groups][Tiles][2];
      Piece piece{};
      for (int i = 0, first = 0; first < job_.keys.dim; ++i, first += job_.key_piece.values) {
        piece = pipeline.template next<false>(i, first_token());
        if (has_rows) multiply_keys(piece, first, products);
      }
      if (has_rows) find_scores(stretch, left, piece, products, weights);
      if constexpr (Slabs == 0) {
        add_importance(stretch, left, weights);
      } else {
        if (has_rows) apply_softmax(weights);
        for (int i = 0, first = stretch.first_value; first < stretch.end_value;
             ++i, first += job_.value_piece.values) {
          piece = pipeline.template next<true>(i, first_token());
          if (has_rows) multiply_values(stretch, piece, first, weights);
        }
      }
    }
    if constexpr (Slabs > 0 && SplitsRows) write_rows(stretch);
    if constexpr (Slabs > 0 && !SplitsRows) merge_warps(stretch);
  }

 private:
  static constexpr int kRows = AttentionShape{Groups, Tiles, SplitsRows, Slabs}.rows();
  static constexpr int kTokens = AttentionShape{Groups, Tiles, SplitsRows, Slabs}.tokens();
  static constexpr int kValues = 64 * Slabs;
  using Weights = float[Groups][Tiles][2];

  // The warp's first row and token, and the lane's place in a matrix: see multiply_add.
  KVX_INLINE static int first_row() { return SplitsRows ? 8 * Groups * warp_index() : 0; }
  KVX_INLINE static int first_token() { return SplitsRows ? 0 : 8 * Tiles * warp_index(); }
  KVX_INLINE static int g() { return lane_index() / 4; }
  KVX_INLINE static int t() { return lane_index() % 4; }

  KVX_INLINE float* query(int row) const {
    return reinterpret_cast<float*>(shared_memory()) + row * query_stride(job_.keys.dim);
  }
  KVX_INLINE uint8_t* stages() const { return reinterpret_cast<uint8_t*>(query(kRows)); }

  // The length may be known only here, so the task says which part it is and not where that lies.
  KVX_INLINE Stretch task_stretch() const {
    const Reach reach = view_.reach(view_.query_row(task_.first_row).query,
                                    view_.query_row(task_.first_row + rows_ - 1).query);
    const int64_t tiles = (int64_t{reach.visible} + kTokens - 1) / kTokens;
    const int64_t each =
        greater<int64_t>((tiles + task_.parts - 1) / task_.parts * kTokens, kLeastPartTokens);
    const int first_value = static_cast<int>(blockIdx.z) * kValues;
    return {segment_.first_block,
            reach,
            static_cast<int>(lesser<int64_t>(task_.part * each, reach.visible)),
            static_cast<int>(lesser<int64_t>((task_.part + 1) * each, reach.visible)),
            view_.kv_head(),
            first_value,
            lesser(first_value + kValues, job_.values.dim)};
  }

  // The pipeline's first barrier shows the queries to all warps.
  KVX_INLINE void start(const Stretch& stretch) {
    KVX_NO_UNROLL
    for (int row = warp_index(); row < kRows && stretch.begin < stretch.end; row += kWarps) {
      if (row < rows_) {
        view_.read_query(view_.query_row(task_.first_row + row), query(row));
      } else {
        clear_row(query(row), job_.keys.dim);
      }
    }
    plain_ = view_.plain_tokens(view_.query_row(task_.first_row + rows_ - 1).query);
    KVX_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const int row = first_row() + 8 * group + g();
      query_rows_[group] = view_.query_row(task_.first_row + lesser(row, rows_ - 1));
      limit_[group] = row < rows_ ? view_.limit(query_rows_[group].query) : 0;
      reference_[group] =
          Slabs ? -FLT_MAX : load<float>(view_.row_of(job_.lse, query_rows_[group]));
    }
  }

  KVX_INLINE void multiply_keys(const Piece& piece, int first,
                                float (&products)[Groups][Tiles][4]) const {
    with_loads(job_.keys, [&](auto loads) {
      add_key_products<decltype(loads)>(
          piece, query(first_row()) + first, query_stride(job_.keys.dim),
          lesser(job_.keys.dim - first, job_.key_piece.values), products);
    });
  }

  // The lane's token `i` of a tile, counted in the segment. Past the stretch, it is past all
  // limits.
  KVX_INLINE static int token_of(const Stretch& stretch, int left, int tile, int i) {
    const int place = first_token() + 8 * tile + 2 * t() + i;
    return place < left ? token_in(stretch.reach, stretch.end - left + place) : INT32_MAX;
  }

  KVX_INLINE void find_scores(const Stretch& stretch, int left, const Piece& piece,
                              const float (&products)[Groups][Tiles][4], Weights& scores) const {
    KVX_UNROLL
    for (int at = 0; at < 2 * Tiles; ++at) {
      const int tile = at / 2;
      const int i = at % 2;
      const int token = token_of(stretch, left, tile, i);
      const bool plain = token >= plain_.begin && token < plain_.end;
      const float scale = job_.keys.scales ? as_float(piece.headers[8 * tile + 2 * t() + i]) : 1.0f;
      KVX_UNROLL
      for (int group = 0; group < Groups; ++group) {
        float term = -INFINITY;
        if (token < limit_[group]) term = plain ? 0.0f : view_.term(query_rows_[group], token);
        const float product = products[group][tile][i] + products[group][tile][i + 2];
        scores[group][tile][i] = final_score(job_.rule, product * scale, term);
      }
    }
  }

  // Turns scores into weights, relative to the greatest score so far.
  KVX_INLINE void apply_softmax(Weights& weights) {
    KVX_UNROLL
    for (int group = 0; group < Groups; ++group) {
      float raised = reference_[group];
      KVX_UNROLL
      for (int at = 0; at < 2 * Tiles; ++at) raised = fmaxf(raised, weights[group][at / 2][at % 2]);
      raised = max_of_lanes<4>(raised);
      const float keep = softmax_exp(reference_[group] - raised);
      reference_[group] = raised;
      total_[group] *= keep;
      KVX_UNROLL
      for (int at = 0; at < 2 * Tiles; ++at) {
        float& weight = weights[group][at / 2][at % 2];
        weight = softmax_exp(weight - raised);
        total_[group] += weight;
      }
      // The lane's sums belong to other rows than its scores do.
      keep_[group][0] = __shfl_sync(kAllLanes, keep, 8 * t());
      keep_[group][1] = __shfl_sync(kAllLanes, keep, 8 * t() + 4);
    }
  }

  KVX_INLINE void multiply_values(const Stretch& stretch, const Piece& piece, int first,
                                  Weights& weights) {
    if (job_.values.scales && first == stretch.first_value) {
      KVX_UNROLL
      for (int at = 0; at < 2 * Tiles * Groups; ++at) {
        const int tile = at / 2 % Tiles, i = at % 2;
        weights[at / 2 / Tiles][tile][i] *= as_float(piece.headers[8 * tile + 2 * t() + i]);
      }
    }
    const int count = lesser(stretch.end_value - first, job_.value_piece.values);
    KVX_NO_UNROLL
    for (int done = 0; done < count; done += 64) {
      // The tensor cores round towards 0, which would add up over a long sequence.
      float fresh[Groups][4][4] = {};
      with_loads(job_.values, [&](auto loads) {
        add_value_products<decltype(loads)>(piece, done, weights, fresh);
      });
      KVX_UNROLL
      for (int slab = 0; slab < Slabs; ++slab) {
        if (64 * slab != first - stretch.first_value + done) continue;
        KVX_UNROLL
        for (int at = 0; at < 16 * Groups; ++at) {
          const int group = at / 16, j = at / 4 % 4, c = at % 4;
          float& sum = sums_[slab][group][j][c];
          sum = fmaf(sum, keep_[group][c % 2], fresh[group][j][c]);
        }
      }
    }
  }

  KVX_INLINE void add_importance(const Stretch& stretch, int left, const Weights& scores) const {
    const Tables& whole = job_.sequences;
    KVX_UNROLL
    for (int at = 0; at < 2 * Tiles; ++at) {
      const float score = scores[0][at / 2][at % 2];
      const float row_weight =
          score == -INFINITY ? 0.0f : softmax_exp(fminf(score - reference_[0], 0.0f));
      const float weight = sum_of_lanes<4>(row_weight);
      const int token = token_of(stretch, left, at / 2, at % 2);
      if (g() != 0 || token == INT32_MAX) continue;
      const Slot slot =
          slot_of(whole, whole.segments[segment_.batch].first_block, view_.index_of(token));
      const int64_t place = int64_t{slot.block} * whole.block_size + slot.offset;
      atomicAdd(job_.importance + place * job_.kv_heads + stretch.head, weight);
    }
  }

  KVX_INLINE float* partial(int row) const {
    const int64_t place = (int64_t{blockIdx.x} * job_.heads + blockIdx.y) * job_.unit_rows + row;
    return job_.partials + place * partial_stride(job_.values.dim);
  }

  // Calls put(row, value, sum) for the warp's rows and the slice's values, and end(row, reference,
  // total) once for each row.
  template <class Put, class End>
  KVX_INLINE void for_results(const Put& put, const End& end) const {
    KVX_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const float total = sum_of_lanes<1, 4>(total_[group]);
      if (t() == 0) end(8 * group + g(), reference_[group], total);
      KVX_UNROLL
      for (int at = 0; at < 16 * Slabs; ++at) {
        const int slab = at / 16, j = at / 4 % 4, c = at % 4;
        put(8 * group + 2 * t() + c % 2, 64 * slab + 8 * g() + 2 * j + c / 2,
            sums_[slab][group][j][c]);
      }
    }
  }

  KVX_INLINE void write_tail(int row, float reference, float total) const {
    if (row >= rows_ || blockIdx.z != 0) return;
    float* const tail = partial(row) + padded(job_.values.dim);
    tail[0] = reference;
    tail[1] = total;
  }

  KVX_INLINE void write_rows(const Stretch& stretch) const {
    for_results(
        [&](int row, int value, float sum) {
          row += first_row();
          value += stretch.first_value;
          if (row < rows_ && value < stretch.end_value) partial(row)[value] = sum;
        },
        [&](int row, float reference, float total) {
          write_tail(first_row() + row, reference, total);
        });
  }

  KVX_INLINE void merge_warps(const Stretch& stretch) const {
    constexpr int kStride = kValues + kPartialTail;
    float* const all = reinterpret_cast<float*>(stages());
    float* const warp_sums = all + warp_index() * kRows * kStride;
    __syncthreads();  // all warps are done with the stages
    for_results([&](int row, int value, float sum) { warp_sums[row * kStride + value] = sum; },
                [&](int row, float reference, float total) {
                  warp_sums[row * kStride + kValues] = reference;
                  warp_sums[row * kStride + kValues + 1] = total;
                });
    __syncthreads();
    for (int row = warp_index(); row < rows_; row += kWarps) {
      const auto of = [&](int warp, int i) { return all[(warp * kRows + row) * kStride + i]; };
      float reference = -FLT_MAX;
      float shares[kWarps];
      KVX_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) reference = fmaxf(reference, of(warp, kValues));
      KVX_UNROLL
      for (int warp = 0; warp < kWarps; ++warp) {
        shares[warp] = softmax_exp(of(warp, kValues) - reference);
      }
      const auto merged = [&](int i) {
        float sum = 0.0f;
        KVX_UNROLL
        for (int warp = 0; warp < kWarps; ++warp) sum = fmaf(of(warp, i), shares[warp], sum);
        return sum;
      };
      for (int i = lane_index(); stretch.first_value + i < stretch.end_value; i += kWarp) {
        partial(row)[stretch.first_value + i] = merged(i);
      }
      if (lane_index() == 0) write_tail(row, reference, merged(kValues + 1));
    }
  }

  const AttendArguments& job_;
  const Task task_;
  const PackedSegment& segment_;
  const SegmentView view_;
  const int rows_;
  TokenSpan plain_;
  QueryRow query_rows_[Groups];
  int limit_[Groups];
  float reference_[Groups];
  float total_[Groups] = {};
  float keep_[Groups][2];  // what the latest tile leaves of the sums before it
  float sums_[Slabs ? Slabs : 1][Groups][4][4] = {};
};

#define KVX_ATTENTION_KERNEL(name, shape, blocks)                                    \
  KVX_KERNEL(name, AttendArguments, blocks) {                                        \
    Attention<shape.groups, shape.tiles, shape.splits_rows, shape.slabs>(job).run(); \
  }

KVX_ATTENTION_KERNEL(decode, kDecode, 3)
KVX_ATTENTION_KERNEL(decode_wide, kDecodeWide, 2)
KVX_ATTENTION_KERNEL(decode_tall, kDecodeTall, 2)
KVX_ATTENTION_KERNEL(prefill, kPrefill, 2)
KVX_ATTENTION_KERNEL(weigh_tokens, kWeigh, 3)

}  // namespace kvx::cuda
