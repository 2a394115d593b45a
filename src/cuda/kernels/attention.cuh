// The general attention kernel, for any formats and head sizes. A block takes one task, one KV head
// and one slice of the values, and leaves a partial result for each row. In decoding, its warps
// share their rows and split the tokens; in prefill, they share the tokens and split the rows.
#pragma once

#include "cuda/kernels/finish.cuh"
#include "cuda/kernels/pipeline.cuh"

namespace kvx::cuda {

template <int Groups, int Tiles, bool SplitsRows, int Slabs>
class Attention {
 public:
  KVX_INLINE explicit Attention(const TaskView& view)
      : job_(view.job),
        view_(view),
        rows_(view.task.rows),
        slice_{static_cast<int>(blockIdx.z) * kValues,
               lesser((static_cast<int>(blockIdx.z) + 1) * kValues, job_.values.dim)} {}

  KVX_INLINE void run() {
    const Stretch stretch = view_.stretch(view_.whole_reach(), kTokens);
    Pipeline<kTokens> pipeline(view_, stretch, slice_, stages());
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
        for (int i = 0, first = slice_.first; first < slice_.end;
             ++i, first += job_.value_piece.values) {
          piece = pipeline.template next<true>(i, first_token());
          if (has_rows) multiply_values(piece, first, weights);
        }
      }
    }
    if constexpr (Slabs > 0 && SplitsRows) write_rows();
    if constexpr (Slabs > 0 && !SplitsRows) merge_warps();
  }

 private:
  static constexpr int kRows = AttentionShape{Groups, Tiles, SplitsRows, Slabs}.rows();
  static constexpr int kTokens = AttentionShape{Groups, Tiles, SplitsRows, Slabs}.tokens();
  static constexpr int kValues = 64 * Slabs;
  using Weights = float[Groups][Tiles][2];

  // The warp's first row and token, and the lane's place in a matrix: see multiply_add.
  KVX_INLINE static int first_row() { return SplitsRows ? 8 * Groups * warp_index() : 0; }
  KVX_INLINE static int first_token() { return SplitsRows ? 0 : 8 * Tiles * warp_index(); }
  KVX_INLINE static int g() { return quad_index(); }
  KVX_INLINE static int t() { return lane_in_quad(); }

  KVX_INLINE float* query(int row) const {
    return reinterpret_cast<float*>(shared_memory()) + row * query_stride(job_.keys.dim);
  }
  KVX_INLINE uint8_t* stages() const { return reinterpret_cast<uint8_t*>(query(kRows)); }

  // The pipeline's first barrier shows the queries to all warps.
  KVX_INLINE void start(const Stretch& stretch) {
    KVX_NO_UNROLL
    for (int row = warp_index(); row < kRows && stretch.begin < stretch.end; row += kWarps) {
      if (row < rows_) {
        view_.read_query(view_.row(row), query(row));
      } else {
        clear_row(query(row), job_.keys.dim);
      }
    }
    plain_ = view_.plain_tokens(view_.task.first_query, view_.last_query());
    KVX_UNROLL
    for (int group = 0; group < Groups; ++group) {
      const int row = first_row() + 8 * group + g();
      query_rows_[group] = view_.row(row);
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

  KVX_INLINE void multiply_values(const Piece& piece, int first, Weights& weights) {
    if (job_.values.scales && first == slice_.first) {
      KVX_UNROLL
      for (int at = 0; at < 2 * Tiles * Groups; ++at) {
        const int tile = at / 2 % Tiles, i = at % 2;
        weights[at / 2 / Tiles][tile][i] *= as_float(piece.headers[8 * tile + 2 * t() + i]);
      }
    }
    const int count = lesser(slice_.end - first, job_.value_piece.values);
    KVX_NO_UNROLL
    for (int done = 0; done < count; done += 64) {
      // The tensor cores round towards 0, which would add up over a long sequence.
      float fresh[Groups][4][4] = {};
      with_loads(job_.values, [&](auto loads) {
        add_value_products<decltype(loads)>(piece, done, weights, fresh);
      });
      KVX_UNROLL
      for (int slab = 0; slab < Slabs; ++slab) {
        if (64 * slab != first - slice_.first + done) continue;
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
    const Tables& whole = view_.wave.sequences;
    KVX_UNROLL
    for (int at = 0; at < 2 * Tiles; ++at) {
      const float score = scores[0][at / 2][at % 2];
      const float row_weight =
          score == -INFINITY ? 0.0f : softmax_exp(fminf(score - reference_[0], 0.0f));
      const float weight = sum_of_lanes<4>(row_weight);
      const int token = token_of(stretch, left, at / 2, at % 2);
      if (g() != 0 || token == INT32_MAX) continue;
      const Slot slot =
          slot_of(whole, whole.segments[view_.segment.batch].first_block, view_.index_of(token));
      const int64_t place = int64_t{slot.block} * whole.block_size + slot.offset;
      atomicAdd(view_.wave.importance + place * job_.keys.heads + view_.kv_head(), weight);
    }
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
    float* const tail = view_.partial(row) + padded(job_.values.dim);
    tail[0] = reference;
    tail[1] = total;
  }

  KVX_INLINE void write_rows() const {
    for_results(
        [&](int row, int value, float sum) {
          row += first_row();
          value += slice_.first;
          if (row < rows_ && value < slice_.end) view_.partial(row)[value] = sum;
        },
        [&](int row, float reference, float total) {
          write_tail(first_row() + row, reference, total);
        });
  }

  KVX_INLINE void merge_warps() const {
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
      float* const merged = all + row * kStride;  // in place of the first warp's sums
      const Softmax state = merge_parts<kWarps>(merged, kRows * kStride, kWarps, kValues, merged);
      for (int i = lane_index(); slice_.first + i < slice_.end; i += kWarp) {
        view_.partial(row)[slice_.first + i] = merged[i];
      }
      if (lane_index() == 0) write_tail(row, state.reference, state.total);
    }
  }

  const AttendArguments& job_;
  const TaskView& view_;
  const int rows_;
  const Slice slice_;
  TokenSpan plain_;
  QueryRow query_rows_[Groups];
  int limit_[Groups];
  float reference_[Groups];
  float total_[Groups] = {};
  float keep_[Groups][2];  // what the latest tile leaves of the sums before it
  float sums_[Slabs ? Slabs : 1][Groups][4][4] = {};
};

template <int Groups, int Tiles, bool SplitsRows, int Slabs>
KVX_INLINE void attend_generally(const WaveArguments& wave) {
  if (own_task(wave).rows == 0) return;
  const TaskView view(wave, own_source(wave));
  Attention<Groups, Tiles, SplitsRows, Slabs>(view).run();
  if constexpr (Slabs > 0 && !SplitsRows) finish_if_last<8>(wave);
}

#define KVX_ATTENTION_KERNEL(name, shape, blocks)                                     \
  KVX_KERNEL(name, WaveArguments, blocks) {                                           \
    attend_generally<shape.groups, shape.tiles, shape.splits_rows, shape.slabs>(job); \
  }

KVX_ATTENTION_KERNEL(decode, kDecode, 3)
KVX_ATTENTION_KERNEL(decode_wide, kDecodeWide, 2)
KVX_ATTENTION_KERNEL(decode_tall, kDecodeTall, 2)
KVX_ATTENTION_KERNEL(prefill, kPrefill, 2)
KVX_ATTENTION_KERNEL(weigh_tokens, kWeigh, 3)

}  // namespace kvx::cuda
