#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <cstdlib>

#include "base/message.h"

namespace kvx::cpu {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels,
    neon_dotprod_kernels;
#ifdef KVX_EMULATED_AVX512
extern const Kernels avx512_emulated_kernels;
#endif

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> builds;
#if defined(__x86_64__)
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      builds.push_back(&avx512_kernels);
    }
    builds.push_back(&avx2_kernels);
  }
#elif defined(__aarch64__)
#ifdef __APPLE__
  int has_dotprod = 0;
  size_t size = sizeof has_dotprod;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dotprod, &size, nullptr, 0);
#else
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  if (has_dotprod) builds.push_back(&neon_dotprod_kernels);
  builds.push_back(&neon_kernels);
#endif
  builds.push_back(&portable_kernels);
#ifdef KVX_EMULATED_AVX512
  builds.push_back(&avx512_emulated_kernels);
#endif
  return builds;
}

const Kernels& chosen_kernels() {
  const char* const setting = std::getenv("KVX_ISA");
  std::string wanted = lowercase_trimmed(setting ? setting : "");
  if (wanted == "avx-512") wanted = "avx512";
  static const auto& builds = *new std::vector(runnable_kernels());
  std::string names;
  for (const Kernels* build : builds) {
    if (wanted.empty() || wanted == build->name) return *build;
    names += text(names.empty() ? "" : ", ", build->name);
  }
  fail("KVX_ISA is '", setting, "', but this CPU runs only ", names, ". Choose one, or unset it.");
}

}  // namespace kvx::cpu
