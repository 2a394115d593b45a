#pragma once

#include <cstdint>
#include <list>
#include <mutex>

namespace kvx {

// A mutex that fork() waits for, so that a child process inherits it unlocked and finds whole what
// it guards. Whoever holds one must not take, make or destroy another.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();

 private:
  std::list<std::mutex*>::iterator entry_;
};

// How many fork() calls lie between the first use of this file and this process.
int64_t forks_so_far();

}  // namespace kvx
