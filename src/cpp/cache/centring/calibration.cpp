#include "cache/centring/calibration.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/device.h"
#include "formats/kv4.h"

namespace kvx::core {
namespace {

// With fewer rows than this, a channel's power is mostly chance.
constexpr int64_t kLeastRows = 12;
// A centre takes away a channel's mean, but for this share of its power.
constexpr double kShareOfMeanLeft = 0.03;
// A balance is drawn towards 1 by this many powers of 2. Small ones are as much noise as signal,
// and change as RoPE turns a channel into its partner.
constexpr double kDoubtedOctaves = 0.5;
// Without queries, only the channels with this many times the usual power are scaled down.
constexpr double kOutlierPower = 8;

// Some tokens of one head.
struct HeadRows {
  const float* row(int64_t token) const {
    return all.data() + (token * layout.heads + head) * layout.dim;
  }

  const RowLayout& layout;
  std::span<const float> all;
  int head;
};

// Lists the tokens that are typical and finite, and do not repeat the one before, as padding does.
std::vector<int64_t> telling_tokens(const HeadRows& keys, const HeadRows& values) {
  const auto is_finite = [](const HeadRows& rows, int64_t token) {
    return std::all_of(rows.row(token), rows.row(token) + rows.layout.dim,
                       [](float x) { return std::isfinite(x); });
  };
  std::vector<int64_t> tokens;
  for (int64_t token = kFirstTypicalToken; token < kFrameTokens; ++token) {
    // RoPE turns the keys of equal tokens, but not their values.
    const float* const value = values.row(token);
    const bool repeats = std::equal(value, value + values.layout.dim, values.row(token - 1));
    if (!repeats && is_finite(keys, token) && is_finite(values, token)) tokens.push_back(token);
  }
  return tokens;
}

std::vector<double> mean_of(const HeadRows& rows, std::span<const int64_t> tokens) {
  std::vector<double> mean(rows.layout.dim);
  for (const int64_t token : tokens) {
    for (int i = 0; i < rows.layout.dim; ++i) mean[i] += rows.row(token)[i] / std::ssize(tokens);
  }
  return mean;
}

// The power of each channel that a centre leaves to the codes.
std::vector<double> spread_of(const HeadRows& rows, std::span<const int64_t> tokens) {
  const std::vector<double> mean = mean_of(rows, tokens);
  std::vector<double> spread(mean.size());
  for (int i = 0; i < rows.layout.dim; ++i) {
    spread[i] = kShareOfMeanLeft * mean[i] * mean[i];
    for (const int64_t token : tokens)
      spread[i] += std::pow(rows.row(token)[i] - mean[i], 2) / std::ssize(tokens);
  }
  return spread;
}

// The middle one of those that are finite, or 0.
double median_of(std::vector<double> numbers) {
  std::erase_if(numbers, [](double number) { return !std::isfinite(number); });
  if (numbers.empty()) return 0;
  const auto middle = numbers.begin() + numbers.size() / 2;
  std::nth_element(numbers.begin(), middle, numbers.end());
  return *middle;
}

// Returns the logarithm of each channel's balance. A score's error is least where the keys'
// channels are multiplied by the fourth root of the queries' power over their own.
std::vector<double> balance_octaves(std::vector<double> spread,
                                    std::span<const double> query_powers) {
  std::vector<double> octaves(spread.size());
  const double usual_spread = median_of(spread);
  for (size_t i = 0; i < spread.size(); ++i) {
    const double power =
        query_powers.empty() ? std::min(spread[i], kOutlierPower * usual_spread) : query_powers[i];
    octaves[i] = std::log2(power / spread[i]) / 4;
  }
  if (query_powers.empty()) return octaves;
  const double usual = median_of(octaves);
  for (double& octave : octaves) {
    octave -= usual;
    octave -= std::clamp(octave, -kDoubtedOctaves, kDoubtedOctaves);
  }
  return octaves;
}

void write_balance(std::span<const double> octaves, uint8_t* balance) {
  // A channel that is 0 at first need not stay so. Both it and its neighbours should stay readable.
  constexpr double kMostOctaves = 10;
  for (size_t i = 0; i < octaves.size(); ++i) {
    const double octave =
        std::isfinite(octaves[i]) ? std::clamp(octaves[i], -kMostOctaves, kMostOctaves) : 0;
    balance[i] = static_cast<uint8_t>(std::lround(octave * kBalanceSteps));
  }
}

// The head's balance has been written.
void write_centre(const HeadRows& rows, std::span<const int64_t> tokens, uint8_t* frame) {
  const Cohorts cohorts = rows.layout.cohorts;
  const std::vector<double> mean = mean_of(rows, tokens);
  std::vector<float> centre(mean.size());
  for (int i = 0; i < cohorts.dim; ++i) {
    const int steps = static_cast<int8_t>(frame[cohorts.balance_at(rows.head) + i]);
    centre[i] = static_cast<float>(std::clamp(mean[i], -65504.0, 65504.0)) *
                std::bit_cast<float>(Kv4::balance_bits(steps));
  }
  if (rows.layout.rotated) {
    host_device().operations()->rotate(Tensor(centre.data(), kFloat32, {cohorts.dim}));
  }
  const float greatest =
      std::abs(std::ranges::max(centre, {}, [](float x) { return std::abs(x); }));
  for (int i = 0; greatest > 0 && i < cohorts.dim; ++i) {
    frame[cohorts.frame_centre_at(rows.head) + i] =
        static_cast<uint8_t>(std::lround(centre[i] / greatest * INT8_MAX));
  }
}

}  // namespace

void add_queries(QueryPowers& powers, const RowLayout& keys, int query_heads,
                 std::span<const float> queries) {
  const int heads_per_kv_head = query_heads / keys.heads;
  const int64_t rows = std::ssize(queries) / keys.dim;
  powers.sums.resize(int64_t{keys.heads} * keys.dim);
  for (int64_t row = 0; row < rows; ++row) {
    double* const sums = powers.sums.data() + row % query_heads / heads_per_kv_head * keys.dim;
    for (int i = 0; i < keys.dim; ++i) sums[i] += std::pow(double{queries[row * keys.dim + i]}, 2);
  }
  powers.rows += rows / keys.heads;
}

std::vector<uint8_t> calibrate(const LayerLayout& layer, std::span<const float> keys,
                               std::span<const float> values, const QueryPowers& powers) {
  std::vector<uint8_t> frame(layer.frame_bytes());
  for (int head = 0; head < layer.keys.heads; ++head) {
    const HeadRows head_keys{layer.keys, keys, head};
    const HeadRows head_values{layer.values, values, head};
    const std::vector<int64_t> tokens = telling_tokens(head_keys, head_values);
    if (layer.keys.is_centred() && std::ssize(tokens) >= kLeastRows) {
      std::span<const double> query_powers;
      if (powers.rows >= kLeastRows)
        query_powers = std::span(powers.sums).subspan(head * layer.keys.dim, layer.keys.dim);
      write_balance(balance_octaves(spread_of(head_keys, tokens), query_powers),
                    frame.data() + layer.keys.cohorts.balance_at(head));
    }
    if (layer.keys.is_centred()) write_centre(head_keys, tokens, frame.data());
    if (layer.values.is_centred()) write_centre(head_values, tokens, frame.data());
  }
  return frame;
}

}  // namespace kvx::core
