#include "cache/centring/frames.h"

#include <algorithm>

namespace kvx::core {

Frames::Frames(const Layout& layout)
    : layout_(&layout), layers_(layout.cohort_tokens ? layout.layers.size() : 0) {}

Frames::Frames(const Layout& layout, std::span<const uint8_t> bytes, HeapLedger& heap)
    : Frames(layout) {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    const Frame frame = bytes.first(layout.layers[layer].frame_bytes());
    bytes = bytes.subspan(frame.size());
    const bool is_zero = std::ranges::all_of(frame, [](uint8_t byte) { return byte == 0; });
    if (!is_zero) fix(layer, {frame.begin(), frame.end()}, heap);
  }
}

int64_t Frames::size(const Layout& layout) {
  int64_t bytes = 0;
  for (const LayerLayout& layer : layout.layers) bytes += layer.frame_bytes();
  return bytes;
}

std::vector<uint8_t> Frames::bytes() const {
  std::vector<uint8_t> all;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    const Frame frame = (*this)[layer];
    all.insert(all.end(), frame.begin(), frame.end());
  }
  return all;
}

bool Frames::operator==(const Frames& other) const {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    if (layers_[layer] == other.layers_[layer]) continue;
    if (!std::ranges::equal((*this)[layer], other[layer])) return false;
  }
  return true;
}

Frame Frames::operator[](int layer) const {
  if (layers_.empty()) return {};
  if (is_fixed(layer)) return layers_[layer]->frame;
  return Frame(layout_->zero_frame).first(layout_->layers[layer].frame_bytes());
}

QueryPowers Frames::query_powers(int layer) const {
  return layers_[layer] ? layers_[layer]->powers : QueryPowers{};
}

void Frames::set_query_powers(int layer, QueryPowers powers, HeapLedger& heap) {
  set(layer, {.frame = {}, .powers = std::move(powers)}, heap);
}

void Frames::fix(int layer, std::vector<uint8_t> frame, HeapLedger& heap) {
  set(layer, {.frame = std::move(frame), .powers = {}}, heap);
}

void Frames::fix_until_queries(int layer, std::vector<uint8_t> frame, QueryPowers powers,
                               HeapLedger& heap) {
  set(layer, {.frame = std::move(frame), .powers = std::move(powers), .awaits_queries = true},
      heap);
}

void Frames::set(int layer, Layer state, HeapLedger& heap) {
  const int64_t bytes = state.frame.size() + state.powers.sums.size() * sizeof(double);
  state.charge.set(heap, bytes + sizeof(Layer) + 2 * kAllocationBytes);
  layers_[layer] = std::make_shared<const Layer>(std::move(state));
}

void Frames::reset() noexcept { std::ranges::fill(layers_, nullptr); }

}  // namespace kvx::core
