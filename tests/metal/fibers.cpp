// Runs threadgroups. A fiber runs until it must wait, and each SIMD group runs as far ahead as it
// can. Every other threadgroup goes in reverse order, so a missing barrier shows in either
// direction.
#include <sys/mman.h>
#include <xmmintrin.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include "emulator.h"

// Saves the caller's registers on its stack and that in *from, then resumes the stack `to`.
extern "C" void kvx_switch_fiber(void** from, void* to);
asm(R"(.pushsection .text
.hidden kvx_switch_fiber
.globl kvx_switch_fiber
kvx_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
.popsection)");

namespace emulator {
namespace {

constexpr size_t kPage = 4096, kMostThreads = 1024, kStackBytes = 64 << 10;
constexpr size_t kThreadgroupBytes = 32 << 10;
constexpr int kFinished = -1;

struct Fiber {
  Thread thread;
  void* stack_pointer;
  int line;  // where it waits
  bool for_threadgroup;
};

struct Machine {
  std::mutex mutex;
  const Kernel* kernel = nullptr;
  void* const* buffers = nullptr;
  void* scheduler = nullptr;
  Fiber fibers[kMostThreads];
  Fiber *running = nullptr, *last = nullptr;
  int direction = 1;
  unsigned char offers[kMostThreads / 32][2][kOfferRows][16];
  std::vector<std::unique_ptr<std::byte[]>> stacks;
  std::vector<std::unique_ptr<GuardedMemory>> shared;
  size_t shared_bytes = 0;
};
Machine& machine = *new Machine;

void resume(void** from, Fiber* fiber) {
  machine.running = fiber;
  runtime().current = &fiber->thread;
  kvx_switch_fiber(from, fiber->stack_pointer);
}

// A lane hands over to the next itself, and the last to the scheduler.
void wait(bool whole_threadgroup, int line) {
  Fiber* const self = machine.running;
  self->line = line;
  self->for_threadgroup = whole_threadgroup;
  self == machine.last ? kvx_switch_fiber(&self->stack_pointer, machine.scheduler)
                       : resume(&self->stack_pointer, self + machine.direction);
}

void start_fiber() {
  machine.kernel->run(machine.buffers);
  wait(true, kFinished);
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
  ++machine.running->thread.matrix_operations;
  return machine.running->thread.lane == 0;
}

void load(Matrix& to, const float* from, size_t row_step, size_t column_step) {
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

// Up to the next barrier of the whole threadgroup, whose line it returns.
int run_simd_group(Fiber* lanes) {
  machine.last = lanes + (machine.direction > 0 ? 31 : 0);
  do {
    resume(&machine.scheduler, lanes + (machine.direction > 0 ? 0 : 31));
    for (int lane = 1; lane < 32; ++lane) {
      require(lanes[lane].line == lanes[0].line &&
                  lanes[lane].thread.matrix_operations == lanes[0].thread.matrix_operations,
              "the lanes of a SIMD group diverge in", machine.kernel->name);
    }
  } while (!lanes[0].for_threadgroup);
  return lanes[0].line;
}

void run_threadgroup(unsigned x, unsigned y, unsigned z, unsigned threads) {
  for (const auto& memory : machine.shared) {
    if (memory) memory->poison();
  }
  std::memset(machine.offers, 0, threads / 32 * sizeof machine.offers[0]);
  for (unsigned i = 0; i < threads; ++i) {
    // Six registers, where `ret` goes, and room for a return address that is never used.
    void** const top = reinterpret_cast<void**>(machine.stacks[i].get() + kStackBytes) - 8;
    top[6] = reinterpret_cast<void*>(start_fiber);
    machine.fibers[i] = {{{x, y, z}, i / 32, i % 32, 0, 0, machine.offers[i / 32]}, top, 0, false};
  }
  const unsigned groups = threads / 32;
  for (int line = 0; line != kFinished;) {
    for (unsigned turn = 0; turn < groups; ++turn) {
      const unsigned group = machine.direction > 0 ? turn : groups - 1 - turn;
      const int reached = run_simd_group(machine.fibers + 32 * group);
      require(turn == 0 || reached == line, "a barrier diverges in", machine.kernel->name);
      line = reached;
    }
  }
}

}  // namespace

GuardedMemory::GuardedMemory(size_t bytes)
    : size_(bytes), mapped_((bytes + kPage - 1) / kPage * kPage + 2 * kPage) {
  mapping_ = static_cast<std::byte*>(
      mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  require(!mprotect(mapping_ + kPage, mapped_ - 2 * kPage, PROT_READ | PROT_WRITE), "no memory");
  data_ = mapping_ + mapped_ - kPage - (bytes + 15) / 16 * 16;
  poison();
}

GuardedMemory::~GuardedMemory() { munmap(mapping_, mapped_); }

// Large, but finite as a float: the kernels would redo a row that NaN spoils, and hide a race.
void GuardedMemory::poison() { std::memset(data_, 0x4b, size_); }

Runtime& runtime() {
  static Runtime instance{nullptr, wait, threadgroup_memory, load, store, multiply};
  return instance;
}

void dispatch(const Kernel& kernel, void* const* buffers, std::array<size_t, 3> threadgroups,
              size_t threads) {
  require(threads > 0 && threads % 32 == 0 && threads <= kMostThreads, "a bad threadgroup size");
  const std::lock_guard lock(machine.mutex);
  machine.kernel = &kernel;
  machine.buffers = buffers;
  machine.shared.clear();
  machine.shared_bytes = 0;
  while (machine.stacks.size() < threads) machine.stacks.emplace_back(new std::byte[kStackBytes]);
  // Apple's GPUs flush subnormal floats to 0.
  const unsigned modes = _mm_getcsr();
  _mm_setcsr(modes | 0x8040);
  for (unsigned z = 0; z < threadgroups[2]; ++z) {
    for (unsigned y = 0; y < threadgroups[1]; ++y) {
      for (unsigned x = 0; x < threadgroups[0]; ++x) {
        machine.direction = (x + y + z) % 2 ? -1 : 1;
        run_threadgroup(x, y, z, threads);
      }
    }
  }
  _mm_setcsr(modes);
}

}  // namespace emulator
