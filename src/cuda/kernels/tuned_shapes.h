// The sizes of the tuned attention kernels, which the host needs too. Their head sizes are
// constants.
#pragma once

#include "cuda/kernels/arguments.h"

namespace kvx::cuda {

// Rows in shared memory are this much further apart, so that eight of them meet no bank twice.
inline constexpr int kRowPadding = 16;

// Each warp has its own tiles of tokens, which it stages in turn in two places.
struct DecodeShape {
  static constexpr int kRows = 8;
  static constexpr int kMostWarps = 12;
  static constexpr int kCentredFactors = 7;  // for each token: see CentredTiles

  int dim;
  int bits;  // of a code: 16, 8, or 4 for kv4

  KVX_CONSTEXPR int most_warps() const { return dim > 128 ? 8 : kMostWarps; }
  KVX_CONSTEXPR int tokens() const { return bits == 4 || dim * bits <= 1024 ? 32 : 16; }
  KVX_CONSTEXPR int row_stride() const { return dim * bits / 8 + kRowPadding; }
  // A tile's keys, or its values.
  KVX_CONSTEXPR int side_bytes() const {
    if (bits == 4) return Cohorts{kMostCohortTokens, 1, dim}.record_bytes();
    return tokens() * (row_stride() + (bits == 8 ? 4 : 0));
  }
  KVX_CONSTEXPR int stage_bytes() const { return 2 * side_bytes(); }
  // The terms, each row's limit and list, and then kv4's factors.
  KVX_CONSTEXPR int scratch_floats() const {
    return kRows * (tokens() + 2) + (bits == 4 ? kCentredFactors * tokens() : 0);
  }
  KVX_CONSTEXPR int warp_bytes() const { return 2 * stage_bytes() + 4 * scratch_floats(); }
  KVX_CONSTEXPR bool has_queries_in_registers() const { return dim <= 128; }
  // A block has these once: see ResidentQueries.
  KVX_CONSTEXPR int common_bytes() const {
    const int parts = (bits == 16 ? 1 : 0) + (has_queries_in_registers() ? 0 : 2);
    return parts * 2 * kRows * dim;
  }
};

// What fast prefill keeps about each query row.
struct RowNotes {
  float factor;         // that turns its products into scores
  int32_t limit, list;  // see terms.cuh
};

// The warps share tiles of 16-bit keys and values, which they stage in turn in two places. Each
// has its own rows.
struct PrefillShape {
  static constexpr int kTokenFactors = 3;  // see PrefillTile

  int dim;

  KVX_CONSTEXPR int warp_rows() const { return dim > 128 ? 16 : 32; }
  KVX_CONSTEXPR int rows() const { return kWarps * warp_rows(); }
  KVX_CONSTEXPR int tokens() const { return 4096 / dim; }
  KVX_CONSTEXPR int row_stride() const { return 2 * dim + kRowPadding; }

  // A stage has the keys, the values, and then the factors.
  KVX_CONSTEXPR int side_bytes() const { return tokens() * row_stride(); }
  KVX_CONSTEXPR int stage_bytes() const { return 2 * side_bytes() + 4 * kTokenFactors * tokens(); }

  // Where things start in shared memory. The queries are first.
  KVX_CONSTEXPR int stages_at() const { return rows() * row_stride(); }
  KVX_CONSTEXPR int row_notes_at() const { return stages_at() + 2 * stage_bytes(); }
  KVX_CONSTEXPR int terms_at() const {
    return row_notes_at() + static_cast<int>(sizeof(RowNotes)) * rows();
  }
  KVX_CONSTEXPR int bytes(int term_rows) const {
    return terms_at() + 4 * kWarps * term_rows * tokens();
  }
};

// Whether all the query heads of a query have the same terms.
KVX_CONSTEXPR bool heads_share_terms(const AttentionRule& rule, bool mask_has_heads) {
  return rule.alibi_heads == 0 && !mask_has_heads;
}

}  // namespace kvx::cuda
