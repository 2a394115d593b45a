// How much of the machine this process may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace kvx {

// The CPUs that this process may run on, or its container's quota if that is less.
int usable_cpus();
// Main memory without swap, or its container's limit if that is less.
int64_t usable_memory();

// The tightest CPU quota, rounded up, of the groups in `membership` (a file such as
// /proc/self/cgroup) and of their ancestors under `root`. Knows cgroup versions 1 and 2.
std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root);
// The same for bytes of memory.
std::optional<int64_t> cgroup_memory(const std::string& membership, const std::string& root);

}  // namespace kvx
