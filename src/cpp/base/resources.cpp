#include "base/resources.h"

#include <unistd.h>
#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/arithmetic.h"
#include "base/threads.h"

namespace kvx {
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

std::optional<int64_t> memory_of(const std::string& folder) {
  int64_t bytes = 0;
  if (!(std::ifstream(folder + "/memory.max") >> bytes)) {
    std::ifstream(folder + "/memory.limit_in_bytes") >> bytes;
  }
  return bytes > 0 ? std::optional(bytes) : std::nullopt;
}

template <class Number>
std::optional<Number> tightest(const std::string& membership, const std::string& root,
                               const std::string& controller,
                               std::optional<Number> (*limit_of)(const std::string&)) {
  std::optional<Number> least;
  std::ifstream groups(membership);
  for (std::string line; std::getline(groups, line);) {  // id:controllers:path
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == line.npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == line.npos)
      continue;
    const std::string mount = controllers.empty() ? root : root + "/" + controller;
    for (std::string path = line.substr(second + 1);; path.resize(path.rfind('/'))) {
      if (const auto own = limit_of(mount + path)) least = std::min(*own, least.value_or(*own));
      if (path.find('/') == path.npos) break;
    }
  }
  return least;
}

}  // namespace

std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root) {
  return tightest(membership, root, "cpu", quota_of);
}

std::optional<int64_t> cgroup_memory(const std::string& membership, const std::string& root) {
  return tightest(membership, root, "memory", memory_of);
}

int64_t usable_memory() {
  static const int64_t bytes =
      std::min(int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE),
               cgroup_memory("/proc/self/cgroup", "/sys/fs/cgroup").value_or(INT64_MAX));
  return bytes;
}

int usable_cpus() {
  int cpus = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  if (cpu_set_t set; sched_getaffinity(0, sizeof set, &set) == 0) cpus = CPU_COUNT(&set);
  cpus = std::min(cpus, cgroup_cpus("/proc/self/cgroup", "/sys/fs/cgroup").value_or(cpus));
#endif
  return std::max(cpus, 1);
}

}  // namespace kvx
