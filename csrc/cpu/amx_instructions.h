// AMX's instructions, written as assembly because GCC's intrinsics do not say that they touch memory.
#pragma once

#include "cpu/worker.h"

namespace fastlm::cpu::FASTLM_ISA::tiles {

template <class Configuration>
FASTLM_INLINE void load_configuration(const Configuration& configuration) {
  asm volatile("ldtilecfg %0" ::"m"(configuration));
}

inline void release() {
  asm volatile("tilerelease");
}

template <int tile>
FASTLM_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(tile));
}

// Unless it is `kept`, what is loaded does not push the sums' destination out of the first-level cache, where
// a store costs a quarter of what it does in the second.
template <int tile>
FASTLM_INLINE void load(const void* from, int64_t stride, bool kept = false) {
  if (kept) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(tile) : "memory");
  } else {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(tile) : "memory");
  }
}

template <int tile>
FASTLM_INLINE void store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(tile) : "memory");
}

template <int sums, int left, int right>
FASTLM_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(left), "i"(right));
}

}  // namespace fastlm::cpu::FASTLM_ISA::tiles
