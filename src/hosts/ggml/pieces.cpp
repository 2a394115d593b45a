#include "hosts/ggml/pieces.h"

#include <algorithm>
#include <functional>

namespace kvx::ggml {
namespace {

// The mask is read as the bits of its float16 terms, so that the compiler vectorizes the loops.
constexpr uint16_t kHidden = 0xfc00;
constexpr uint16_t kAllButSign = 0x7fff;

// Gathers the rows of the mask that make one piece.
class PieceBuilder {
 public:
  explicit PieceBuilder(int64_t columns) : shown_(columns), changed_(columns) {}

  // Adds a row, unless that would waste too much: each query pays for all the piece's columns.
  bool try_to_add(const uint16_t* row) {
    const size_t columns = shown_.size();
    int32_t own = 0;
    int32_t together = 0;
    for (size_t i = 0; i < columns; ++i) {
      own += row[i] != kHidden;
      together += static_cast<uint16_t>(shown_[i] | (row[i] ^ kHidden)) != 0;
    }
    // A call for each query would cost more than a few columns do.
    constexpr int64_t kFreeColumns = 128;
    const int64_t paid_for = (std::ssize(rows_) + 1) * (together - kFreeColumns);
    if (paid_for > (needed_ + own) * 3 / 2) return false;

    for (size_t i = 0; i < columns; ++i) {
      shown_[i] |= row[i] ^ kHidden;
      changed_[i] |= row[i] & kAllButSign;
    }
    needed_ += own;
    shown_count_ = together;
    rows_.push_back(row);
    return true;
  }

  // Returns the piece that ends before `next_query`, and starts a new one.
  Piece finish(int64_t stream, int64_t next_query) {
    const std::identity is_set;
    const int64_t end = shown_.rend() - std::find_if(shown_.rbegin(), shown_.rend(), is_set);
    const int64_t begin =
        std::find_if(shown_.begin(), shown_.begin() + end, is_set) - shown_.begin();
    const int64_t masked_from =
        std::find_if(changed_.begin() + begin, changed_.begin() + end, is_set) - changed_.begin();
    Piece piece{stream, next_query - std::ssize(rows_), std::ssize(rows_), begin, masked_from, end};
    if (2 * shown_count_ < end - begin) list_columns(piece);
    std::ranges::fill(shown_, 0);
    std::ranges::fill(changed_, 0);
    rows_.clear();
    needed_ = 0;
    return piece;
  }

 private:
  // Sequences that grow together in one cache take turns in its cells, so no whole tile is hidden.
  void list_columns(Piece& piece) const {
    for (int64_t column = piece.begin; column < piece.end; ++column) {
      if (shown_[column]) piece.listed.push_back(static_cast<int32_t>(column));
    }
    const auto first_masked =
        std::ranges::find_if(piece.listed, [&](int32_t column) { return changed_[column] != 0; });
    for (const uint16_t* const row : rows_) {
      for (auto column = first_masked; column != piece.listed.end(); ++column) {
        piece.terms.push_back(row[*column]);
      }
    }
    piece.begin = 0;
    piece.masked_from = first_masked - piece.listed.begin();
    piece.end = std::ssize(piece.listed);
  }

  std::vector<uint16_t> shown_;    // not 0 where some row shows the column
  std::vector<uint16_t> changed_;  // not 0 where some row's term is not
  std::vector<const uint16_t*> rows_;
  int64_t shown_count_ = 0;
  int64_t needed_ = 0;  // the columns that the rows show, added up
};

}  // namespace

std::vector<Piece> cut_into_pieces(const Node& attention) {
  const int64_t queries = attention.sources[kQueries]->sizes[1];
  const int64_t streams = attention.sources[kQueries]->sizes[3];
  const Node* const mask = attention.sources[kMask];
  const int64_t columns =
      attention.sources[kRows] ? mask->sizes[0] : attention.sources[kKeys]->sizes[1];
  std::vector<Piece> pieces;
  // A mask for each head is rare, and is left to the kernels, which skip the tiles that it hides.
  if (!mask || mask->sizes[2] > 1) {
    for (int64_t stream = 0; stream < streams; ++stream) {
      pieces.push_back({stream, 0, queries, 0, mask ? 0 : columns, columns});
    }
    return pieces;
  }

  PieceBuilder builder(columns);
  for (int64_t stream = 0; stream < streams; ++stream) {
    const std::byte* const rows = mask->data + stream % mask->sizes[3] * mask->strides[3];
    for (int64_t query = 0; query < queries; ++query) {
      const auto* const row = reinterpret_cast<const uint16_t*>(rows + query * mask->strides[1]);
      while (!builder.try_to_add(row)) pieces.push_back(builder.finish(stream, query));
    }
    pieces.push_back(builder.finish(stream, queries));
  }
  std::ranges::sort(pieces, std::greater(), &Piece::work);
  return pieces;
}

bool is_tiny(const Node& attention) {
  constexpr int64_t kLeastProducts = 40'000;
  constexpr int64_t kMostColumnsToRead = 256;  // llama.cpp pads the cells to this
  const Node& q = *attention.sources[kQueries];
  const Node* const mask = attention.sources[kMask];
  const bool is_mask_ready = mask && mask->op == kNoOp;
  if (q.sizes[1] * q.sizes[3] > 1 || !is_mask_ready || mask->sizes[0] > kMostColumnsToRead) {
    return false;
  }
  const auto* const row = reinterpret_cast<const uint16_t*>(mask->data);
  const int64_t shown = mask->sizes[0] - std::count(row, row + mask->sizes[0], kHidden);
  return shown * q.sizes[2] * q.sizes[0] < kLeastProducts;
}

bool have_same_pieces(const Node& attention, const Node& other) {
  const Node& q = *attention.sources[kQueries];
  const Node& other_q = *other.sources[kQueries];
  return attention.sources[kMask] == other.sources[kMask] &&
         attention.sources[kRows] == other.sources[kRows] &&
         attention.sources[kKeys]->sizes[1] == other.sources[kKeys]->sizes[1] &&
         q.sizes[1] == other_q.sizes[1] && q.sizes[3] == other_q.sizes[3];
}

}  // namespace kvx::ggml
