// Cuts a node's attention into pieces by its mask. A ggml mask covers the whole cache for every
// query: its empty cells and other sequences too. All layers share it, so it is read only once.
#pragma once

#include <cstdint>
#include <vector>

#include "hosts/ggml/abi.h"

namespace kvx::ggml {

// Neighbouring queries of one stream, which see much the same columns of the mask.
struct Piece {
  int64_t stream;
  int64_t first_query;
  int64_t queries;
  // They see no column outside [begin, end), and the mask is all 0 in [begin, masked_from).
  int64_t begin;
  int64_t masked_from;
  int64_t end;
  // If they see few of the columns between their first and their last, this lists those, and the
  // three numbers above are places in the list. `terms` is then their mask from `masked_from` on.
  std::vector<int32_t> listed = {};
  std::vector<uint16_t> terms = {};

  int64_t work() const { return queries * (end - begin + 1); }
};

// Every query is in one piece, and the piece with the most work comes first.
std::vector<Piece> cut_into_pieces(const Node& attention);

// Whether the node is one query that sees so few cells that ggml ends it before kvx has started:
// between a model's layers, kvx's code leaves the CPU's caches. It may be asked before the graph
// runs.
bool is_tiny(const Node& attention);

// Whether the pieces of one node hold for the other too.
bool have_same_pieces(const Node& attention, const Node& other);

}  // namespace kvx::ggml
