#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/cores.h"
#include "base/resources.h"
#include "check.h"
#include "kvx/threads.h"
#include "model.h"

namespace {

struct CountingHost : kvx::ThreadHost {
  bool run(int, void (*work)(void*), void* argument) noexcept override {
    ++jobs;
    std::thread first(work, argument), second(work, argument), surplus(work, argument);
    first.join();
    second.join();
    surplus.join();
    return true;
  }
  int jobs = 0;
};

std::vector<float> attend(kvx::Sequence& sequence) {
  test::Floats q(3, 8, 32, 1), out(3, 8, 32, 2);
  const kvx::Tensor target = out.tensor();
  sequence.attend(0, q.tensor(), {.out = &target});
  return out.values;
}

kvx::Sequence filled() {
  kvx::set_num_threads(2);
  kvx::Sequence sequence = kvx::Cache({.layers = {{2, {32}, {32}}}}).sequence();
  test::Floats x(600, 2, 32, 3);
  sequence.append(0, x.tensor(), x.tensor());
  return sequence;
}

}  // namespace

TEST(a_host_can_supply_the_threads) {
  kvx::Sequence sequence = filled();
  const std::vector<float> expected = attend(sequence);
  CountingHost host;
  {
    const kvx::ScopedThreadHost scope(&host);
    CHECK(attend(sequence) == expected);
  }
  CHECK(attend(sequence) == expected && host.jobs == 1);
}

TEST(threads_share_caches_and_the_pool) {
  kvx::Sequence roots[] = {filled(), filled()};
  const std::vector<float> expected = attend(roots[0]);
  std::atomic<int> right = 0;
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&, i] {
      test::Floats x(20, 2, 32, i);
      for (int turn = 0; turn < 5; ++turn) {
        kvx::Sequence fork = roots[i % 2].fork();
        fork.append(0, x.tensor(), x.tensor());
        fork.truncate(600);
        right += attend(fork) == expected;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == 20);
}

TEST(efficiency_cores_are_left_out) {
  namespace fs = std::filesystem;
  using Cpus = std::vector<int>;
  const fs::path root = fs::temp_directory_path() / kvx::text("kvx-cores-", getpid());
  const auto put = [&](const std::string& name, const auto& content) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << "\n";
  };
  const Cpus all{0, 1, 2, 3, 4, 5};
  const auto fast = [&](const char* machine, const Cpus& cpus) {
    return kvx::performance_cores(cpus, root / machine);
  };
  CHECK(fast("alike", all) == all);

  const int capacities[] = {280, 280, 855, 855, 855, 1024};
  for (const int cpu : all)
    put(kvx::text("phone/system/cpu/cpu", cpu, "/cpu_capacity"), capacities[cpu]);
  CHECK(fast("phone", all) == Cpus({2, 3, 4, 5}));
  CHECK(fast("phone", {0, 1}) == Cpus({0, 1}));

  put("laptop/cpu_atom/cpus", "1,3-4");
  CHECK(fast("laptop", all) == Cpus({0, 2, 5}));
  CHECK(fast("laptop", {3, 4}) == Cpus({3, 4}));
  fs::remove_all(root);
}

TEST(the_tightest_container_quota_counts) {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / kvx::text("kvx-cgroup-", getpid());
  const auto put = [&](const char* name, const char* content) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
  };
  const auto cpus = [&](const char* membership) {
    put("membership", membership);
    return kvx::cgroup_cpus(root / "membership", root);
  };
  put("pod/cpu.max", "250000 100000\n");
  put("pod/app/cpu.max", "max 100000\n");
  put("memory/small/memory.limit_in_bytes", "4096\n");
  put("large/memory.max", "8192\n");
  put("large/inner/memory.max", "max\n");
  put("groups", "0::/large/inner\n");
  CHECK(kvx::cgroup_memory(root / "groups", root) == 8192);
  put("groups", "0::/large/inner\n3:memory:/small\n");
  CHECK(kvx::cgroup_memory(root / "groups", root) == 4096);
  put("cpu/old/cpu.cfs_quota_us", "50000\n");
  put("cpu/old/cpu.cfs_period_us", "100000\n");
  const auto nested = cpus("0::/pod/app\n"), unlimited = cpus("0::/\n");
  const auto version_1 = cpus("5:cpuset:/pod\n4:cpu,cpuacct:/old\n");
  fs::remove_all(root);
  CHECK(nested == 3 && !unlimited && version_1 == 1);
}
