#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>
#include <cstdlib>

#include "base/message.h"

namespace kvx::cpu {

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_vnni_kernels;
extern const Kernels neon_kernels, neon_dotprod_kernels, neon_fp16_kernels, neon_i8mm_kernels;
#ifdef KVX_EMULATED_AVX512
extern const Kernels avx_vnni_emulated_kernels;
extern const Kernels avx512_emulated_kernels, avx512_vnni_emulated_kernels;
#endif

namespace {

#if defined(__x86_64__)
void add_native_kernels(std::vector<const Kernels*>& builds) {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) builds.push_back(&avx512_vnni_kernels);
    builds.push_back(&avx512_kernels);
  }
  // Older compilers do not know this feature by name.
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) {
    builds.push_back(&avx_vnni_kernels);
  }
  builds.push_back(&avx2_kernels);
#ifdef KVX_EMULATED_AVX512
  builds.push_back(&avx_vnni_emulated_kernels);
#endif
}
#elif defined(__aarch64__)
#ifdef __APPLE__
bool has_feature(const char* name) {
  int has_it = 0;
  size_t size = sizeof has_it;
  return sysctlbyname(name, &has_it, &size, nullptr, 0) == 0 && has_it != 0;
}
#endif

// Each build needs all that those after it need.
void add_native_kernels(std::vector<const Kernels*>& builds) {
#ifdef __APPLE__
  const bool has_dotprod = has_feature("hw.optional.arm.FEAT_DotProd");
  const bool has_fp16 = has_feature("hw.optional.arm.FEAT_FHM");
  const bool has_i8mm = has_feature("hw.optional.arm.FEAT_I8MM");
#else
  const bool has_dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  const bool has_fp16 = getauxval(AT_HWCAP) & HWCAP_ASIMDFHM;
  const bool has_i8mm = getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#endif
  if (has_dotprod && has_fp16 && has_i8mm) builds.push_back(&neon_i8mm_kernels);
  if (has_dotprod && has_fp16) builds.push_back(&neon_fp16_kernels);
  if (has_dotprod) builds.push_back(&neon_dotprod_kernels);
  builds.push_back(&neon_kernels);
}
#else
void add_native_kernels(std::vector<const Kernels*>&) {}
#endif

}  // namespace

std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> builds;
  add_native_kernels(builds);
  builds.push_back(&portable_kernels);
#ifdef KVX_EMULATED_AVX512
  builds.push_back(&avx512_emulated_kernels);
  builds.push_back(&avx512_vnni_emulated_kernels);
#endif
  return builds;
}

const Kernels& chosen_kernels() {
  const char* const setting = std::getenv("KVX_ISA");
  std::string wanted = lowercase_trimmed(setting ? setting : "");
  std::ranges::replace(wanted, '_', '-');
  if (wanted.starts_with("avx-512")) wanted.erase(3, 1);
  static const auto& builds = *new std::vector(runnable_kernels());
  std::string names;
  for (const Kernels* build : builds) {
    if (wanted.empty() || wanted == build->name) return *build;
    names += text(names.empty() ? "" : ", ", build->name);
  }
  fail("KVX_ISA is '", setting, "', but this CPU runs only ", names, ". Choose one, or unset it.");
}

}  // namespace kvx::cpu
