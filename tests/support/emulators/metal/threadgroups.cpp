// Runs threadgroups: their memory and their matrices.
#include <xmmintrin.h>

#include <chrono>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

constexpr size_t kMostThreads = 1024, kThreadgroupBytes = 32 << 10;

struct Machine {
  std::mutex mutex;
  const Kernel* kernel = nullptr;
  void* const* buffers = nullptr;
  unsigned x = 0, y = 0, z = 0;
  unsigned char offers[kMostThreads / 32][2][kOfferRows][16];
  std::vector<std::unique_ptr<GuardedMemory>> shared;
  size_t shared_bytes = 0;
};
Machine& machine = *new Machine;

void wait_in_shader(bool whole_threadgroup, int line) {
  Thread* const self = runtime().current;
  wait(whole_threadgroup, line, self->matrix_operations);
  runtime().current = self;
}

void run_thread(unsigned i) {
  Thread thread{{machine.x, machine.y, machine.z}, i / 32, i % 32, 0, 0, machine.offers[i / 32]};
  runtime().current = &thread;
  machine.kernel->run(machine.buffers);
  wait_in_shader(false, 0);  // to compare the lanes' last matrix operations
}

void* threadgroup_memory(int number, unsigned long bytes) {
  if (number >= std::ssize(machine.shared)) machine.shared.resize(number + 1);
  if (!machine.shared[number]) {
    machine.shared[number] = std::make_unique<GuardedMemory>(bytes);
    machine.shared_bytes += (bytes + 15) / 16 * 16;
    require(machine.shared_bytes <= kThreadgroupBytes, "over 32 KB of threadgroup memory");
  }
  return machine.shared[number]->data();
}

// A matrix's layout is opaque, so lane 0 may hold all of it. It waits for no other lane, which
// shows up a missing barrier. The lanes' counts must agree at their next wait.
bool holds_matrices() {
  ++runtime().current->matrix_operations;
  return runtime().current->lane == 0;
}

template <class Number>
void load(Matrix& to, const Number* from, size_t row_step, size_t column_step) {
  if (!holds_matrices()) return;
  for (size_t i = 0; i < 64; ++i)
    to.rows[i / 8][i % 8] = from[i / 8 * row_step + i % 8 * column_step];
}

void store(const Matrix& from, float* to, size_t row_step) {
  if (!holds_matrices()) return;
  for (size_t i = 0; i < 8; ++i) std::memcpy(to + i * row_step, from.rows[i], sizeof from.rows[i]);
}

void multiply(Matrix& result, const Matrix& a, const Matrix& b, const Matrix* plus) {
  if (!holds_matrices()) return;
  Matrix sum = plus ? *plus : Matrix{};
  for (int row = 0; row < 8; ++row) {
    for (int i = 0; i < 8; ++i) {
      for (int column = 0; column < 8; ++column)
        sum.rows[row][column] += a.rows[row][i] * b.rows[i][column];
    }
  }
  result = sum;
}

}  // namespace

Runtime& runtime() {
  static Runtime instance{nullptr,        0,     wait_in_shader, threadgroup_memory, load<float>,
                          load<_Float16>, store, multiply};
  return instance;
}

void dispatch(const Kernel& kernel, unsigned constants, void* const* buffers,
              std::array<size_t, 3> threadgroups, size_t threads) {
  const std::lock_guard lock(machine.mutex);
  machine.kernel = &note_run(kernel, 0);
  runtime().constants = constants;
  machine.buffers = buffers;
  machine.shared.clear();
  machine.shared_bytes = 0;
  // Apple's GPUs flush subnormal floats to 0.
  const unsigned modes = _mm_getcsr();
  _mm_setcsr(modes | 0x8040);
  // They run backwards, as the first threadgroups of a decode step store what no other may read.
  for (machine.z = threadgroups[2]; machine.z-- > 0;) {
    for (machine.y = threadgroups[1]; machine.y-- > 0;) {
      for (machine.x = threadgroups[0]; machine.x-- > 0;) {
        for (const auto& memory : machine.shared) {
          if (memory) memory->poison();
        }
        std::memset(machine.offers, 0,
                    std::min(threads, kMostThreads) / 32 * sizeof machine.offers[0]);
        const auto start = std::chrono::steady_clock::now();
        run_block(kernel.name, threads, (machine.x + machine.y + machine.z) % 2, run_thread);
        const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
        machine.kernel = &note_run(kernel, taken.count());
      }
    }
  }
  _mm_setcsr(modes);
}

}  // namespace emulator
