// The instruction sets that were built, and which of them this CPU and operating system can run.
#pragma once

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <vector>

#include "cpu/calls.h"

namespace fastlm::cpu {

// clang-format off
namespace baseline { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }
namespace amx { extern const Kernels kernels; }
// clang-format on

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

#if defined(__x86_64__)
inline bool has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

// Linux lends the tile registers only to a process that asks for them.
inline bool enable_amx() {
#if defined(__linux__)
  constexpr unsigned tiles_and_bfloat16 = 1 << 24 | 1 << 22;
  constexpr int request_permission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int tile_data = 18;               // XFEATURE_XTILEDATA
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
         (edx & tiles_and_bfloat16) == tiles_and_bfloat16 &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}
#endif

// Narrowest first. Each needs all that the one before it does.
inline std::vector<InstructionSet> usable_instruction_sets() {
  std::vector<InstructionSet> sets = {{"baseline", &baseline::kernels}};
#if defined(__x86_64__)
  if (!(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())) return sets;
  sets.push_back({"avx2", &avx2::kernels});
  if (!(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))) {
    return sets;
  }
  sets.push_back({"avx512", &avx512::kernels});
  if (!__builtin_cpu_supports("avx512bf16")) return sets;
  sets.push_back({"avx512_bf16", &avx512_bf16::kernels});
  if (enable_amx()) sets.push_back({"amx", &amx::kernels});
#endif
  return sets;
}

}  // namespace fastlm::cpu
