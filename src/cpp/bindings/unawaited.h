// Calls on Apple's GPU that do not wait, as Python sees them. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <vector>

#include "backend/no_wait.h"

namespace kvx::python {

// Whether the thread is in a `kvx.metal.no_wait` block.
bool asks_for_no_wait();
// Waits for torch's work on that GPU.
void finish_torch_work();
// Waits for the calls that went to kvx's own queue, and throws the first error that any has had.
void finish_unawaited_calls();
// The same, but it leaves the error for that function to throw.
bool unawaited_calls_succeed();

// What one call must track of its arguments that are on that GPU.
struct SharedArguments {
  bool has_any() const { return has_torch_tensors || !other_owners.empty(); }

  bool has_torch_tensors = false;  // which torch may still be computing
  std::vector<std::shared_ptr<const void>> other_owners;
};

// While it lives, a call with such arguments goes to torch's stream if all are torch's, and to
// kvx's own queue if none is. Otherwise, and unless the thread has asked for that, it waits.
class UnawaitedCall {
 public:
  UnawaitedCall(SharedArguments& arguments, bool may_skip_wait);
  ~UnawaitedCall();

 private:
  SharedArguments& arguments_;
  NoWait request_;
  std::optional<ScopedNoWait> scope_;
};

void bind_unawaited(nanobind::module_& module);

}  // namespace kvx::python
