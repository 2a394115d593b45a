// Surviving fork(): a mutex that a child can use, and a way to notice that one is in a child.
#pragma once

#include <cstdint>
#include <list>
#include <mutex>

namespace kvx {

// A mutex that fork() waits for, so that a child process inherits it unlocked, and what it guards
// in a consistent state. Whoever holds one must not take, make or destroy another.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();

 private:
  std::list<std::mutex*>::iterator entry_;
};

// Counts the fork() calls that lie between the first use of this file and this process.
int64_t forks_so_far();

// Remembers which process made it. Threads, drivers and files stay with that process, so their
// owner keeps one of these beside them.
class ForkDetector {
 public:
  bool is_in_child() const { return forks_ != forks_so_far(); }

 private:
  int64_t forks_ = forks_so_far();
};

}  // namespace kvx
