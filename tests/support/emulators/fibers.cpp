#include "fibers.h"

#include <sys/mman.h>

#include <cstring>
#include <memory>
#include <vector>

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

constexpr size_t kPage = 4096, kMostThreads = 1024, kStackBytes = 256 << 10;
constexpr int kFinished = -1;

struct Fiber {
  void* stack_pointer;
  int line;  // where it waits
  unsigned progress;
  bool for_block;
};

struct Scheduler {
  void (*body)(unsigned) = nullptr;
  void* stack_pointer = nullptr;
  Fiber fibers[kMostThreads];
  Fiber *running = nullptr, *last = nullptr;
  int direction = 1;
  std::vector<std::unique_ptr<std::byte[]>> stacks;
};
Scheduler& scheduler = *new Scheduler;

void resume(void** from, Fiber* fiber) {
  scheduler.running = fiber;
  kvx_switch_fiber(from, fiber->stack_pointer);
}

void start_fiber() {
  scheduler.body(scheduler.running - scheduler.fibers);
  wait(true, kFinished);
}

// Up to the next barrier of the whole block, whose line it returns.
int run_group(const char* kernel, Fiber* lanes) {
  scheduler.last = lanes + (scheduler.direction > 0 ? 31 : 0);
  do {
    resume(&scheduler.stack_pointer, lanes + (scheduler.direction > 0 ? 0 : 31));
    for (int lane = 1; lane < 32; ++lane) {
      require(lanes[lane].line == lanes[0].line && lanes[lane].progress == lanes[0].progress,
              "the lanes of a SIMD group diverge in", kernel);
    }
  } while (!lanes[0].for_block);
  return lanes[0].line;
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

void GuardedMemory::poison() { std::memset(data_, kPoison, size_); }

// A lane hands over to the next itself, and the last to the scheduler.
void wait(bool whole_block, int line, unsigned progress) {
  Fiber* const self = scheduler.running;
  self->line = line;
  self->progress = progress;
  self->for_block = whole_block;
  self == scheduler.last ? kvx_switch_fiber(&self->stack_pointer, scheduler.stack_pointer)
                         : resume(&self->stack_pointer, self + scheduler.direction);
}

void run_block(const char* kernel, unsigned threads, bool reversed, void (*body)(unsigned)) {
  require(threads > 0 && threads % 32 == 0 && threads <= kMostThreads, "a bad block size in",
          kernel);
  scheduler.body = body;
  scheduler.direction = reversed ? -1 : 1;
  while (scheduler.stacks.size() < threads)
    scheduler.stacks.emplace_back(new std::byte[kStackBytes]);
  for (unsigned i = 0; i < threads; ++i) {
    // Staggered, or all the stacks' tops would fight for the same lines of the CPU's cache.
    std::byte* const end = scheduler.stacks[i].get() + kStackBytes - i % 32 * 384;
    // Six registers, where `ret` goes, and room for a return address that is never used.
    void** const top = reinterpret_cast<void**>(end) - 8;
    top[6] = reinterpret_cast<void*>(start_fiber);
    scheduler.fibers[i] = {top, 0, 0, false};
  }
  const unsigned groups = threads / 32;
  for (int line = 0; line != kFinished;) {
    for (unsigned turn = 0; turn < groups; ++turn) {
      const int reached =
          run_group(kernel, scheduler.fibers + 32 * (reversed ? groups - 1 - turn : turn));
      require(turn == 0 || reached == line, "a barrier diverges in", kernel);
      line = reached;
    }
  }
}

}  // namespace emulator
