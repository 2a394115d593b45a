#include "cpu/cpu_count.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <fstream>
#include <thread>

#include "core/limits.h"

namespace kvx::cpu {
namespace {

std::optional<int> quota_of(const std::string& folder) {
  int64_t quota = 0, period = 0;
  // "max" and -1 both mean no quota.
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min(ceil_div(quota, period), kMaxThreads));
}

}  // namespace

std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root) {
  std::optional<int> least;
  std::ifstream groups(membership);
  for (std::string line; std::getline(groups, line);) {  // id:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == line.npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == line.npos) continue;
    const std::string mount = controllers.empty() ? root : root + "/cpu";
    for (std::string path = line.substr(second + 1);; path.resize(path.rfind('/'))) {
      if (const auto cpus = quota_of(mount + path)) least = std::min(*cpus, least.value_or(*cpus));
      if (path.find('/') == path.npos) break;
    }
  }
  return least;
}

int usable_cpus() {
  int cpus = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) cpus = CPU_COUNT(&set);
  cpus = std::min(cpus, cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup").value_or(cpus));
#endif
  return std::max(cpus, 1);
}

}  // namespace kvx::cpu
