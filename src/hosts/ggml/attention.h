// Computes a flash attention node of ggml's with kvx::ops.
#pragma once

#include <span>
#include <string>

#include "hosts/ggml/abi.h"
#include "hosts/ggml/pieces.h"
#include "kvx/threads.h"

namespace kvx::ggml {

// Says why kvx leaves this node to ggml, or is empty if kvx serves it.
std::string why_declined(const Api& api, const Node& attention);

// The node must be one that kvx serves. It throws if memory runs out, or a listed row is no cell.
void attend(const Node& attention, std::span<const Piece> pieces, ThreadHost& threads);

}  // namespace kvx::ggml
