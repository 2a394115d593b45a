#include "hosts/ggml/graph.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <forward_list>
#include <optional>
#include <vector>

#include "hosts/ggml/attention.h"
#include "hosts/ggml/team.h"

namespace kvx::ggml {
namespace {

// The pieces of one or more nodes. A mask is only ready when the first of those runs.
struct SharedPieces {
  const Node* first_node;
  std::optional<std::vector<Piece>> pieces = {};
  bool is_stale = false;  // whether the mask may have changed for later nodes
};

// What the served nodes of a graph have in common.
struct GraphRun {
  Team team;
  std::forward_list<SharedPieces> shared_pieces;
  std::exception_ptr error;

  SharedPieces& pieces_for(const Node& attention) {
    for (SharedPieces& shared : shared_pieces) {
      if (!shared.is_stale && have_same_pieces(*shared.first_node, attention)) return shared;
    }
    return shared_pieces.emplace_front(SharedPieces{&attention});
  }

  // An operation in place is a view of the tensor that it changes.
  void note_view_of(const Node* viewed) {
    for (SharedPieces& shared : shared_pieces) {
      const Node* const mask = shared.first_node->sources[kMask];
      shared.is_stale |= mask && (mask == viewed || mask->viewed == viewed);
    }
  }
};

// While it lives, an attention node is a custom node that calls kvx.
class ServedNode {
 public:
  ServedNode(Node& node, int32_t custom_op, GraphRun& run)
      : node_(node), original_(node), run_(run), shared_(run.pieces_for(node)) {
    const CustomParameters parameters{compute, kAllThreads, this};
    node.op = custom_op;
    std::memcpy(node.parameters, &parameters, sizeof parameters);
  }
  ~ServedNode() {
    node_.op = original_.op;
    std::ranges::copy(original_.parameters, node_.parameters);
  }
  ServedNode(const ServedNode&) = delete;

 private:
  static void compute(Node*, int thread, int threads, void* context) {
    ServedNode& self = *static_cast<ServedNode*>(context);
    self.run_.team.work_on_node(thread, threads, [&] { self.lead(); });
  }

  void lead() noexcept {
    try {
      if (!shared_.pieces) shared_.pieces = cut_into_pieces(original_);
      attend(original_, *shared_.pieces, run_.team);
    } catch (...) {
      run_.error = std::current_exception();
    }
  }

  Node& node_;
  const Node original_;
  GraphRun& run_;
  SharedPieces& shared_;
};

void serve_nodes(const Api& api, const Layout& layout, Graph* graph, GraphRun& run,
                 std::forward_list<ServedNode>& served, Outcome& outcome) {
  const int count = api.graph_n_nodes(graph);
  for (int i = 0; i < count; ++i) {
    Node& node = *api.graph_node(graph, i);
    if (node.viewed) run.note_view_of(node.viewed);
    if (node.op != layout.attention_op) continue;
    std::string reason = why_declined(api, node);
    if (reason.empty()) {
      // The first node is served whatever its size, so that a short run still shows kvx at work.
      if (outcome.served > 0 && is_tiny(node)) continue;
      served.emplace_front(node, layout.custom_op, run);
      ++outcome.served;
    } else if (outcome.declined++ == 0) {
      outcome.why_declined = std::move(reason);
    }
  }
}

}  // namespace

Outcome compute_with_kvx(const Api& api, const Layout& layout, ComputeGraph stock, Backend* backend,
                         Graph* graph) {
  Outcome outcome;
  GraphRun run;
  std::forward_list<ServedNode> served;
  try {
    serve_nodes(api, layout, graph, run, served, outcome);
  } catch (const std::bad_alloc&) {
    // The remaining nodes stay ggml's.
  }
  outcome.status = stock(backend, graph);
  if (run.error) outcome.status = Status::kFailed;
  outcome.error = run.error;
  return outcome;
}

}  // namespace kvx::ggml
