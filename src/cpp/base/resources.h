// How much of the machine this process may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvx {

// Counts the process's performance cores, or returns its container's quota if that is less.
int usable_cpus();
// Returns the bytes of main memory without swap, or its container's limit if that is less.
int64_t usable_memory();

// Returns the tightest CPU quota, rounded up, of the cgroups that `membership` lists (a file such
// as /proc/self/cgroup) and of their ancestors under `root`. They may be of version 1 or 2.
std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root);
// Returns the tightest limit of those cgroups on bytes of memory.
std::optional<int64_t> cgroup_memory(const std::string& membership, const std::string& root);

}  // namespace kvx
