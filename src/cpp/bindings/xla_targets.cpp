#include "bindings/xla_targets.h"

#include <unordered_map>

#include "base/fork_safe_mutex.h"
#include "bindings/parts.h"

namespace kvx::python {
namespace {

struct XlaTargets {
  ForkSafeMutex mutex;
  std::unordered_map<uint64_t, XlaTarget> by_number;
};

// The table is never destroyed, as XLA's threads may outlive the static objects.
XlaTargets& xla_targets() {
  static XlaTargets* const instance = new XlaTargets;
  return *instance;
}

// The GIL guards these two. The function is never freed.
int64_t xla_target_count = 0;
PyObject* xla_barrier = nullptr;

void add_xla_target(uint64_t number, Object native, nb::callable barrier) {
  const XlaTarget target = nb::isinstance<Sequence>(native)
                               ? XlaTarget(nb::cast<const Sequence&>(native))
                               : XlaTarget(nb::cast<const Batch&>(native));
  if (!xla_barrier) xla_barrier = barrier.release().ptr();
  const std::lock_guard lock(xla_targets().mutex);
  xla_target_count += xla_targets().by_number.emplace(number, target).second;
}

void remove_xla_target(uint64_t number) {
  wait_for_xla();
  std::unique_lock lock(xla_targets().mutex);
  auto removed = xla_targets().by_number.extract(number);
  lock.unlock();
  if (removed) --xla_target_count;
  // Freeing a sequence may wait.
  const ReleasedGil released;
  removed = {};
}

}  // namespace

std::optional<XlaTarget> find_xla_target(uint64_t number) {
  const std::lock_guard lock(xla_targets().mutex);
  const auto found = xla_targets().by_number.find(number);
  if (found == xla_targets().by_number.end()) return std::nullopt;
  return found->second;
}

void wait_for_xla() {
  if (xla_target_count > 0) nb::handle{xla_barrier}();
}

void bind_xla_targets(nb::module_& module) {
  module.def("add_xla_target", add_xla_target);
  module.def("remove_xla_target", remove_xla_target);
}

}  // namespace kvx::python
