// Linux lends the tile registers only to a process that asks for them.
#pragma once

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace fastlm::cpu {

inline bool enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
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

}  // namespace fastlm::cpu
