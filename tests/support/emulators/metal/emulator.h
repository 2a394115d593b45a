// A stand-in for a Metal GPU, for tests alone. It is stricter than a real one: work waits until
// someone waits for it, fresh memory is poisoned, and a broken rule ends the process.
#pragma once

#include <array>
#include <cstddef>
#include <string>

#include "../fibers.h"
#include "shader/link.h"

namespace emulator {

// The kernels of a source, or null and the compiler's messages.
const Kernel* compile(const char* source, std::string& errors);

// Notes that a kernel has run for so long. Returns it, or once its library has been busy enough to
// repay optimizing, the same kernel optimized.
const Kernel& note_run(const Kernel& kernel, double seconds);

Runtime& runtime();
// One fiber for each GPU thread. `constants` has a bit for each function constant.
void dispatch(const Kernel& kernel, unsigned constants, void* const* buffers,
              std::array<size_t, 3> threadgroups, size_t threads);

}  // namespace emulator
