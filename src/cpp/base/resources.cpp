#include "base/resources.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "base/arithmetic.h"
#include "base/cores.h"
#include "base/threads.h"

namespace kvx {
namespace {

constexpr const char* kCgroupMembership = "/proc/self/cgroup";
constexpr const char* kCgroupRoot = "/sys/fs/cgroup";

// Both readers try the files of version 2 first, where "max" means no limit and reads as no number.
std::optional<int> read_cpu_quota(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min(ceil_div(quota, period), kMaxThreads));
}

std::optional<int64_t> read_memory_limit(const std::string& folder) {
  int64_t bytes = 0;
  if (!(std::ifstream(folder + "/memory.max") >> bytes)) {
    std::ifstream(folder + "/memory.limit_in_bytes") >> bytes;
  }
  if (bytes <= 0) return std::nullopt;
  return bytes;
}

// Returns the folders of the process's cgroups that have that controller, and of their ancestors.
std::vector<std::string> cgroup_folders(const std::string& membership, const std::string& root,
                                        const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream lines(membership);
  // Each line is "id:controllers:path". Version 2 lists no controllers.
  for (std::string line; std::getline(lines, line);) {
    const size_t first_colon = line.find(':');
    const size_t second_colon = line.find(':', first_colon + 1);
    if (second_colon == line.npos) continue;
    const std::string controllers = line.substr(first_colon + 1, second_colon - first_colon - 1);
    std::string mount = root;
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == line.npos) continue;
      mount += "/" + controller;
    }
    std::string path = line.substr(second_colon + 1);
    folders.push_back(mount + path);
    while (path.find('/') != path.npos) {
      path.resize(path.rfind('/'));
      folders.push_back(mount + path);
    }
  }
  return folders;
}

template <class Number>
std::optional<Number> tightest_limit(const std::vector<std::string>& folders,
                                     std::optional<Number> (*read_limit)(const std::string&)) {
  std::optional<Number> tightest;
  for (const std::string& folder : folders) {
    const std::optional<Number> limit = read_limit(folder);
    if (limit) tightest = std::min(*limit, tightest.value_or(*limit));
  }
  return tightest;
}

}  // namespace

std::optional<int> cgroup_cpus(const std::string& membership, const std::string& root) {
  return tightest_limit(cgroup_folders(membership, root, "cpu"), read_cpu_quota);
}

std::optional<int64_t> cgroup_memory(const std::string& membership, const std::string& root) {
  return tightest_limit(cgroup_folders(membership, root, "memory"), read_memory_limit);
}

int64_t usable_memory() {
  static const int64_t bytes =
      std::min(int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE),
               cgroup_memory(kCgroupMembership, kCgroupRoot).value_or(INT64_MAX));
  return bytes;
}

int usable_cpus() {
  int cpus = count_performance_cores();
#ifdef __linux__
  cpus = std::min(cpus, cgroup_cpus(kCgroupMembership, kCgroupRoot).value_or(cpus));
#endif
  return std::max(cpus, 1);
}

}  // namespace kvx
