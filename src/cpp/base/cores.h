// Which of a CPU's cores are the fast ones. A task on a slow core holds up all the others.
#pragma once

#include <string>
#include <vector>

namespace kvx {

// Counts the performance cores that this process may run on. Where all are alike, that is all of
// them.
int count_performance_cores();

// Keeps the calling thread on those cores, where the system lets a thread choose.
void stay_on_performance_cores() noexcept;

// Returns those of the CPUs that are not efficiency cores, going by Linux's files under `devices`.
std::vector<int> performance_cores(const std::vector<int>& cpus, const std::string& devices);

}  // namespace kvx
