#include "hosts/ggml/probes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "hosts/ggml/scratch_context.h"

namespace kvx::ggml {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("its ") + what + " have another layout");
}

constexpr size_t kMostSlots = 64;
thread_local size_t called_slot;

template <size_t kSlot>
void* note_call() {
  called_slot = kSlot;
  return nullptr;
}

// Returns the slot that `use` makes ggml call, or kMostSlots. `use` gets a stand-in for the struct,
// in which every slot is a function that only notes its call.
template <class Struct, class Use>
size_t slot_called_by(const Use& use) {
  auto stand_in = []<size_t... kSlot>(std::index_sequence<kSlot...>) {
    return std::array{&note_call<kSlot>...};
  }(std::make_index_sequence<kMostSlots>());
  called_slot = kMostSlots;
  use(reinterpret_cast<Struct*>(stand_in.data()));
  return called_slot;
}

void probe_registration(const Api& api) {
  const auto is_at = [](size_t offset, const auto& use) {
    return slot_called_by<Registration>(use) == offset / sizeof(void*);
  };
  const auto find = [&](Registration* stand_in) { api.backend_reg_get_proc_address(stand_in, ""); };
  expect(is_at(offsetof(Registration, name), api.backend_reg_name) &&
             is_at(offsetof(Registration, device_count), api.backend_reg_dev_count) &&
             is_at(offsetof(Registration, find_function), find),
         "registrations");
}

void probe_types(const Api& api) {
  const std::pair<Type, std::string_view> names[] = {{Type::kF32, "f32"},   {Type::kF16, "f16"},
                                                     {Type::kQ4_0, "q4_0"}, {Type::kQ8_0, "q8_0"},
                                                     {Type::kI32, "i32"},   {Type::kBF16, "bf16"}};
  for (const auto& [type, name] : names) expect(api.type_name(type) == name, "types");
}

void probe_tensors(const Api& api, const ScratchContext& context) {
  const Node* const node = context.tensor(Type::kF16, {2, 3, 5, 7});
  // The name is the last field that is declared, so the others can be read once it is in place.
  expect(api.get_name(node) == node->name, "tensors");
  expect(api.get_data(node) == node->data && node->type == Type::kF16 &&
             std::ranges::equal(node->sizes, std::array<int64_t, 4>{2, 3, 5, 7}) &&
             std::ranges::equal(node->strides, std::array<size_t, 4>{2, 4, 12, 60}),
         "tensors");
}

int32_t probe_attention(const Api& api, const ScratchContext& context) {
  Node* const q = context.tensor(Type::kF32, {32, 3, 2, 1});
  Node* const k = context.tensor(Type::kF16, {32, 64, 1, 1});
  Node* const v = context.tensor(Type::kF16, {32, 64, 1, 1});
  Node* const mask = context.tensor(Type::kF16, {64, 64, 1, 1});
  Node* const sinks = context.tensor(Type::kF32, {2, 1, 1, 1});
  Node* const node = api.flash_attn_ext(context.get(), q, k, v, mask, 0.5f, 8, 30);
  api.flash_attn_ext_add_sinks(node, sinks);

  AttentionParameters parameters;
  std::memcpy(&parameters, node->parameters, sizeof parameters);
  const Node* const sources[std::size(Node{}.sources)] = {q, k, v, mask, sinks};
  expect(std::ranges::equal(node->sources, sources) && parameters.scale == 0.5f &&
             parameters.alibi == 8 && parameters.softcap == 30 &&
             api.op_name(node->op) == std::string_view("FLASH_ATTN_EXT"),
         "attention nodes");
  if (api.flash_attn_ext_rows) {
    Node* const rows = context.tensor(Type::kI32, {64, 1, 1, 1});
    const Node* const listed = api.flash_attn_ext_rows(context.get(), q, k, v, mask, rows, 1, 0, 0);
    expect(listed->op == node->op && listed->sources[kRows] == rows, "lists of rows");
  }
  return node->op;
}

int32_t probe_custom(const Api& api, const ScratchContext& context) {
  const CustomFunction function = [](Node*, int, int, void*) {};
  int marker = 0;
  const Node* const node = api.custom_4d(context.get(), Type::kF32, 1, 1, 1, 1, nullptr, 0,
                                         function, kAllThreads, &marker);
  CustomParameters parameters;
  std::memcpy(&parameters, node->parameters, sizeof parameters);
  expect(parameters.function == function && parameters.threads == kAllThreads &&
             parameters.context == &marker,
         "custom nodes");
  return node->op;
}

}  // namespace

Layout probe(const Api& api) {
  probe_types(api);
  const ScratchContext context(api);
  probe_tensors(api, context);
  probe_registration(api);
  Graph* const empty = api.new_graph(context.get());
  const Layout layout{.attention_op = probe_attention(api, context),
                      .custom_op = probe_custom(api, context),
                      .init_backend_slot = slot_called_by<Device>(
                          [&](Device* device) { api.backend_dev_init(device, nullptr); }),
                      .graph_compute_slot = slot_called_by<Backend>([&](Backend* backend) {
                        api.backend_graph_compute_async(backend, empty);
                      })};
  expect(layout.init_backend_slot < kMostSlots, "devices");
  expect(layout.graph_compute_slot < kMostSlots, "back ends");
  return layout;
}

}  // namespace kvx::ggml
