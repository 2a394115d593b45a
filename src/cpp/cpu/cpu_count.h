#pragma once

#include <optional>
#include <string>

namespace kvx::cpu {

// The CPUs that this process may run on, or its container's quota if that is less.
int usable_cpus();

// The tightest CPU quota, rounded up, of the groups in `membership` (a file such as
// /proc/self/cgroup) and of their ancestors under `root`. Knows cgroup versions 1 and 2.
std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root);

}  // namespace kvx::cpu
