#include "base/cores.h"

#ifdef __linux__
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/message.h"

namespace kvx {
namespace {

// An efficiency core has less than this share of the fastest one's capacity. The middle cores of a
// phone have more.
constexpr double kLeastShareOfCapacity = 0.6;

// The file has a list such as "0-7,16".
bool is_listed(int cpu, const std::string& path) {
  std::ifstream list(path);
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    if (cpu >= first && cpu <= last) return true;
  }
  return false;
}

#ifdef __linux__
constexpr const char* kDevices = "/sys/devices";

std::vector<int> allowed_cpus() {
  std::vector<int> cpus;
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}
#endif

}  // namespace

std::vector<int> performance_cores(const std::vector<int>& cpus, const std::string& devices) {
  // Arm gives each core a capacity, and Intel lists its efficiency cores.
  std::vector<int> capacities;
  int greatest = 0;
  for (const int cpu : cpus) {
    int capacity = is_listed(cpu, devices + "/cpu_atom/cpus") ? 0 : 1;
    if (capacity > 0)
      std::ifstream(text(devices, "/system/cpu/cpu", cpu, "/cpu_capacity")) >> capacity;
    capacities.push_back(capacity);
    greatest = std::max(capacity, greatest);
  }
  std::vector<int> fast;
  for (size_t i = 0; i < cpus.size(); ++i) {
    if (capacities[i] >= kLeastShareOfCapacity * greatest) fast.push_back(cpus[i]);
  }
  return fast;
}

int count_performance_cores() {
  int count = 0;
#ifdef __linux__
  count = static_cast<int>(performance_cores(allowed_cpus(), kDevices).size());
#elif defined(__APPLE__)
  size_t size = sizeof count;
  sysctlbyname("hw.perflevel0.logicalcpu", &count, &size, nullptr, 0);
#endif
  return count > 0 ? count : static_cast<int>(std::thread::hardware_concurrency());
}

void stay_on_performance_cores() noexcept {
#ifdef __linux__
  try {
    const std::vector<int> allowed = allowed_cpus();
    const std::vector<int> fast = performance_cores(allowed, kDevices);
    if (fast.size() == allowed.size()) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    for (const int cpu : fast) CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
  } catch (const std::exception&) {
    // Without memory for the lists, the thread runs wherever the system puts it.
  }
#endif
}

}  // namespace kvx
