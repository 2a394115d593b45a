#include "hosts/ggml/hooks.h"

#include <algorithm>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string_view>

#include "hosts/ggml/graph.h"
#include "hosts/ggml/releases.h"
#include "hosts/ggml/report.h"
#include "hosts/ggml/self_check.h"
#include "kvx/ggml_plugin.h"

namespace kvx::ggml {
namespace {

using InitBackend = Backend* (*)(Device*, const char*);
using UseReference = void (*)(Backend*, bool);
constexpr std::string_view kUseReferenceName = "ggml_backend_cpu_set_use_ref";

// The one ggml that kvx serves. Its fields are set before any hook that reads them is in place.
struct Host {
  enum { kUnchecked, kActive, kRefused } state = kUnchecked;
  Device* cpu = nullptr;
  Api api;
  Layout layout = {};
  InitBackend stock_init = nullptr;
  ComputeGraph stock_compute = nullptr;
  decltype(Registration::find_function) stock_find_function = nullptr;
  UseReference stock_use_reference = nullptr;
};

constinit Host host;
constinit std::mutex host_mutex;

template <class Function>
Function& slot(void* object, size_t index) {
  return static_cast<Function*>(object)[index];
}

ComputeGraph& compute_slot(Backend* backend) {
  return slot<ComputeGraph>(backend, host.layout.graph_compute_slot);
}

Status hooked_compute(Backend* backend, Graph* graph) {
  const Outcome outcome =
      compute_with_kvx(host.api, host.layout, host.stock_compute, backend, graph);
  report_graph(outcome);
  return outcome.status;
}

// ggml's tests ask a back end for the reference kernels, to compare another one with.
void hooked_use_reference(Backend* backend, bool is_wanted) {
  host.stock_use_reference(backend, is_wanted);
  compute_slot(backend) = is_wanted ? host.stock_compute : hooked_compute;
}

void* hooked_find_function(Registration* registration, const char* name) {
  const bool is_hooked = host.stock_use_reference && name == kUseReferenceName;
  if (is_hooked) return reinterpret_cast<void*>(hooked_use_reference);
  return host.stock_find_function(registration, name);
}

void activate() {
  const Api& api = host.api;
  Registration* const registration = api.backend_dev_backend_reg(host.cpu);
  const std::unique_ptr<Backend, void (*)(Backend*)> backend(host.stock_init(host.cpu, nullptr),
                                                             api.backend_free);
  if (!backend) throw std::runtime_error("its CPU back end does not start");
  // The program chooses when threads start, and how many.
  if (void* const set_threads =
          api.backend_reg_get_proc_address(registration, "ggml_backend_set_n_threads")) {
    reinterpret_cast<void (*)(Backend*, int)>(set_threads)(backend.get(), 1);
  }
  host.stock_compute = compute_slot(backend.get());
  check_against_stock(api, host.layout, host.stock_compute, backend.get());

  host.stock_use_reference = reinterpret_cast<UseReference>(
      api.backend_reg_get_proc_address(registration, kUseReferenceName.data()));
  host.stock_find_function = registration->find_function;
  if (host.stock_use_reference) registration->find_function = hooked_find_function;
}

// Runs the check against ggml's kernel, the first time.
bool passes_check() noexcept {
  const std::lock_guard lock(host_mutex);
  if (host.state != Host::kUnchecked) return host.state == Host::kActive;
  try {
    activate();
    host.state = Host::kActive;
    report_active(host.api.version());
  } catch (const std::exception& error) {
    host.state = Host::kRefused;
    slot<InitBackend>(host.cpu, host.layout.init_backend_slot) = host.stock_init;
    report_refusal(host.api.version(), error.what());
  }
  return host.state == Host::kActive;
}

Backend* hooked_init(Device* device, const char* options) {
  Backend* const backend = host.stock_init(device, options);
  if (backend && passes_check()) compute_slot(backend) = hooked_compute;
  return backend;
}

void check_release(std::string_view release) {
  const bool is_known = std::ranges::count(kKnownReleases, release) > 0;
  if (is_known || is_switched_on("KVX_GGML_TRY")) return;
  throw std::runtime_error(
      "kvx has not been tested with this release. To use it if it passes kvx's checks, run "
      "`kvx run --try`, or set KVX_GGML_TRY=1");
}

}  // namespace

bool hook(const Api& api, Device* cpu) noexcept {
  const std::lock_guard lock(host_mutex);
  if (!cpu || (host.cpu && host.cpu != cpu)) {
    report_refusal(api.version(), cpu ? "kvx was loaded for another copy of ggml in this program"
                                      : "it has no CPU back end yet. Load that before kvx");
    return false;
  }
  if (host.cpu) return host.state != Host::kRefused;
  host.cpu = cpu;
  host.api = api;
  try {
    check_release(api.version());
    host.layout = probe(api);
  } catch (const std::exception& error) {
    host.state = Host::kRefused;
    report_refusal(api.version(), error.what());
    return false;
  }
  InitBackend& init = slot<InitBackend>(cpu, host.layout.init_backend_slot);
  host.stock_init = init;
  init = hooked_init;
  return true;
}

bool hook_and_check(const Api& api, Device* cpu) noexcept {
  return hook(api, cpu) && passes_check();
}

}  // namespace kvx::ggml

int64_t kvx_ggml_served_nodes() { return kvx::ggml::served_nodes(); }
