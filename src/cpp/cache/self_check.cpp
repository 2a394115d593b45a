#include "cache/self_check.h"

#include <cmath>
#include <mutex>
#include <set>
#include <vector>

#include "backend/devices.h"
#include "backend/no_wait.h"
#include "base/message.h"
#include "kvx/cache.h"

namespace kvx::core {
namespace {

// These are enough tokens for attention to be split and merged.
constexpr int64_t kTokens = 300;
constexpr int64_t kHeads = 2;
constexpr int64_t kQueryHeads = 8;
constexpr int64_t kDim = 64;

struct Result {
  const char* operation;
  Tensor values;
  float tolerance;
};

// A GPU may have other kernels for the second layer's formats, which are the usual kind.
std::vector<Result> run_case(const std::string& device, Precision precision,
                             std::vector<float>& data) {
  const Encoding bytes{kDim, Format::kInt8};
  Cache cache({.layers = {{kHeads, bytes, {kDim, Format::kFloat16}}, {kHeads, bytes, bytes}},
               .device = device,
               .precision = precision});
  const auto rows = [&](int64_t start, int64_t tokens, int64_t heads) {
    return Tensor(data.data() + start, kFloat32, {tokens, heads, kDim});
  };
  Sequence sequence = cache.sequence();
  for (const int layer : {0, 1}) {
    sequence.append(layer, rows(0, kTokens, kHeads), rows(1, kTokens, kHeads));
  }
  const int64_t accepted[] = {1, 4, 5, 19};
  sequence.accept(20, accepted);
  const KeysValues stored = sequence.read(0);
  // The tolerances allow for a key whose code rounds the other way.
  return {{"stored keys", to_host(stored.keys), 0.01f},
          {"stored values", to_host(stored.values), 0},
          {"decode", sequence.attend(0, rows(2, 1, kQueryHeads)).out, 0.001f},
          {"decode in int8", sequence.attend(1, rows(2, 1, kQueryHeads)).out, 0.001f},
          {"prefill", sequence.attend(0, rows(3, 10, kQueryHeads)).out, 0.001f}};
}

void check_against_host(const std::string& device) {
  const ScopedNoWait waits(nullptr);
  std::vector<float> data(kTokens * kHeads * kDim + 1);
  uint32_t state = 1;
  for (float& value : data) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 8) * 0x1p-22f - 2;
  }
  const std::vector<Result> wanted = run_case("cpu", Precision::kExact, data);
  const std::vector<Result> found = run_case(device, Precision::kFast, data);
  for (size_t i = 0; i < wanted.size(); ++i) {
    const auto* const right = reinterpret_cast<const float*>(wanted[i].values.bytes());
    const auto* const given = reinterpret_cast<const float*>(found[i].values.bytes());
    for (int64_t at = 0; at < wanted[i].values.size(); ++at) {
      if (std::abs(given[at] - right[at]) <= wanted[i].tolerance) continue;
      fail<DeviceError>(get_device(parse_device(device)).hardware_name(),
                        " disagrees with the CPU on ", wanted[i].operation, ": ", given[at],
                        " for ", right[at], ". Use device='cpu', and report this error.");
    }
  }
}

}  // namespace

void check_once_against_host(DLDevice device) {
  if (is_host(device)) return;
  // The check makes a cache on the device, which comes back here.
  static std::recursive_mutex mutex;
  static std::set<std::string> started;
  const std::string name = device_text(device);
  const std::lock_guard lock(mutex);
  if (!started.insert(name).second) return;
  try {
    check_against_host(name);
  } catch (...) {
    started.erase(name);
    throw;
  }
}

}  // namespace kvx::core
