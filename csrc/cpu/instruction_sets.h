// The instruction sets that were built, and which of them this CPU and operating system can run.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <vector>

#include "cpu/amx_permission.h"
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
