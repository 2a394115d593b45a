// What the rule and the mask add to the scores of one tile. A warp of a tuned kernel stages these
// terms in shared memory, as a *list* for each of its rows or, if its heads agree, for each query.
//
// A token is named here by how many places of the stretch are *left* from it on.
#pragma once

#include "cuda/kernels/task_view.cuh"
#include "cuda/kernels/tuned_shapes.h"

namespace kvx::cuda {

// Tells a warp which tiles need more than their products.
template <int Tokens>
struct TileKinds {
  // Whether some row's limit is within the tile that starts with `left`, or before it.
  KVX_INLINE bool is_limited(int left) const { return left - Tokens < shown_to; }
  // Whether some of its terms may be other than 0, apart from that.
  KVX_INLINE bool has_terms(int left) const {
    return left > plain_from || greater(left - Tokens, 0) < plain_to;
  }

  int plain_from, plain_to, shown_to;
};

template <int Tokens>
class Terms {
 public:
  // The warp has the unit's rows [first, first + count), as far as there are such.
  KVX_INLINE Terms(const TaskView& view, const Stretch& stretch, int first, int count)
      : view_(view),
        stretch_(stretch),
        first_(first),
        last_(lesser(first + count, view.task.rows) - 1),
        first_row_(view.row(first)),
        last_query_(view.row(last_).query) {}

  KVX_INLINE TileKinds<Tokens> kinds() const {
    const TokenSpan plain = view_.plain_tokens(first_row_.query, last_query_);
    return {left_at(plain.begin), left_at(plain.end), left_at(view_.limit(first_row_.query))};
  }
  // The row sees only tokens that have more than this left.
  KVX_INLINE int limit_of(int row) const { return left_at(view_.limit(view_.row(row).query)); }
  KVX_INLINE int list_of(int row) const {
    if (!has_list_per_query()) return lesser(row, last_) - first_;
    return view_.row(row).query - first_row_.query;
  }

  // Returns whether any row may see any token. The warp must then be synchronized.
  KVX_INLINE bool stage(int left, float* terms) const {
    const TokenSpan span = view_.mask_only_tokens(first_row_.query, last_query_);
    const bool is_mask_only = view_.job.rule.alibi_heads == 0 &&
                              stretch_.token(left, 0) >= span.begin &&
                              stretch_.token(left, Tokens - 1) < span.end;
    const int lists = 1 + (has_list_per_query() ? last_query_ - first_row_.query : last_ - first_);
    bool shows_any = false;
    KVX_NO_UNROLL
    for (int offset = lane_index(); offset < Tokens; offset += kWarp) {
      const auto put = [&](int list, float term) {
        terms[list * Tokens + offset] = term;
        shows_any |= term != -INFINITY;
      };
      const int token = stretch_.token(left, offset);
      const int column = view_.mask_column(view_.index_of(token));
      if (is_mask_only && column >= 0) {
        read_mask(lists, column, put);
        continue;
      }
      QueryRow row = first_row_;
      KVX_NO_UNROLL
      for (int list = 0; list < lists; ++list, row = next_list(row))
        put(list, view_.term(row, token));
    }
    return __any_sync(kAllLanes, shows_any);
  }

 private:
  KVX_INLINE int left_at(int token) const { return stretch_.end - stretch_.place_of(token); }
  KVX_INLINE bool has_list_per_query() const {
    return heads_share_terms(view_.job.rule, view_.job.mask.head_stride != 0);
  }
  KVX_INLINE QueryRow next_list(QueryRow row) const {
    return has_list_per_query() ? QueryRow{row.query + 1, row.head} : view_.next_row(row);
  }

  // Calls put(list, term) with a column of the mask, of which it loads several rows at once.
  template <class Put>
  KVX_INLINE void read_mask(int lists, int column, const Put& put) const {
    constexpr int kAtOnce = 4;
    const TensorArgument& mask = view_.job.mask;
    const uint8_t* const start =
        row_at(mask, view_.segment.batch, view_.mask_row(0), 0) + column * mask.dim_stride;
    QueryRow row = first_row_;
    KVX_NO_UNROLL
    for (int done = 0; done < lists; done += kAtOnce) {
      const uint8_t* places[kAtOnce];
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        places[i] = start + row.query * mask.token_stride + row.head * mask.head_stride;
        if (done + i + 1 < lists) row = next_list(row);
      }
      float values[kAtOnce];
      with_number_type(mask.type, [&](auto type) {
        KVX_UNROLL
        for (int i = 0; i < kAtOnce; ++i) values[i] = load_number(places[i], type.value);
      });
      KVX_UNROLL
      for (int i = 0; i < kAtOnce; ++i) put(lesser(done + i, lists - 1), values[i]);
    }
  }

  const TaskView view_;
  const Stretch stretch_;
  const int first_, last_;
  const QueryRow first_row_;
  const int last_query_;
};

}  // namespace kvx::cuda
