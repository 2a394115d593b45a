#include "cache/private_api.h"

#include "cache/state.h"

namespace kvx::core {

DLDevice device_of(const Cache& cache) { return Access::cache(cache)->storage.device().id(); }
DLDevice device_of(const Sequence& sequence) {
  return Access::cache(sequence)->storage.device().id();
}
DLDevice device_of(const Batch& batch) { return Access::cache(batch)->storage.device().id(); }
const Layout& layout_of(const Cache& cache) { return Access::cache(cache)->layout; }
const Layout& layout_of(const Sequence& sequence) { return Access::cache(sequence)->layout; }
const Layout& layout_of(const Batch& batch) { return Access::cache(batch)->layout; }
Sequence fork_in_mid_step(const Sequence& sequence) { return Access::fork_in_mid_step(sequence); }
void set_checkpoint(Sequence& sequence, bool on) { Access::set_checkpoint(sequence, on); }

}  // namespace kvx::core
