// Stands in for csrc/cuda/platform.cuh, and for CUDA's built-ins, so that the kernels run on the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_functions.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "cuda/launch.h"
#include "fibers.h"

#undef __forceinline__
#define __forceinline__ inline
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__

namespace fastlm::cuda {

using emulator::blockDim, emulator::blockIdx, emulator::gridDim, emulator::threadIdx;
using std::abs, std::max, std::min;

template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, Stream, Arguments arguments) {
  emulator::run(grid, [&] { kernel(arguments); });
}

inline void await_inputs(const auto&) {
  emulator::note_await();
}
inline void admit_next_kernel() {}
inline void forget_origin(uint32_t&) {}

template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(emulator::shared_memory());
}

template <class T>
const T* in_block(const T* local, int rank) {
  return static_cast<const T*>(emulator::peer_address(local, rank));
}

using emulator::cluster_arrive, emulator::cluster_wait;

inline void cluster_release() {
  cluster_arrive();
}

inline void __syncthreads() {
  emulator::block_barrier();
}

// A hint touches both ends of its range, so that the sanitizers see a wrong one.
inline void prefetch_line(const void* address) {
  *static_cast<const volatile char*>(address);
}

inline void prefetch(const void* address, int bytes) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16) emulator::fail("a prefetch is misaligned");
  prefetch_line(address);
  prefetch_line(static_cast<const char*>(address) + bytes - 1);
}

template <class Words>
Words load_once(const Words* address) {
  return *address;
}

// Every lane gives a value, and can then read any lane's until its next exchange.
template <class Value>
auto exchange(const Value& value) {
  static_assert(sizeof(Value) <= sizeof(emulator::LaneSlot));
  const emulator::LaneSlot* slots = emulator::warp_exchange(&value, sizeof(Value));
  return [slots](int lane) { return *reinterpret_cast<const Value*>(slots[lane % 32].bytes); };
}

template <class Value>
Value __shfl_sync(unsigned, Value value, int lane) {
  return exchange(value)(lane);
}

template <class Value>
Value __shfl_xor_sync(unsigned, Value value, int distance) {
  return exchange(value)(threadIdx.x ^ distance);
}

template <class Value>
Value __shfl_up_sync(unsigned, Value value, int distance) {
  const int lane = threadIdx.x % 32;
  return exchange(value)(lane >= distance ? lane - distance : lane);
}

inline void __syncwarp() {
  exchange(0);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  const auto votes = exchange(vote);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned{votes(lane)} << lane;
  return ballot;
}

inline bool __any_sync(unsigned lanes, bool vote) {
  return __ballot_sync(lanes, vote);
}

template <class T>
void tensor_core_product(float (&sums)[4], uint2 upper, uint2 lower, uint2 column) {
  using Operands = std::array<std::array<float, 4>, 3>;
  const auto widen = [](uint2 words) {
    T halves[4];
    memcpy(static_cast<void*>(halves), &words, sizeof(words));
    return std::array<float, 4>{halves[0], halves[1], halves[2], halves[3]};
  };
  const auto operands = exchange(Operands{widen(upper), widen(lower), widen(column)});
  const int lane = threadIdx.x % 32;
  for (int member = 0; member < 4; ++member) {
    const Operands rows = operands(lane / 4 * 4 + member);
    for (int side = 0; side < 2; ++side) {
      const std::array<float, 4> columns = operands((lane % 4 * 2 + side) * 4 + member)[2];
      for (int depth = 0; depth < 4; ++depth) {
        sums[side] += rows[0][depth] * columns[depth];
        sums[2 + side] += rows[1][depth] * columns[depth];
      }
    }
  }
}

inline uint32_t atomicAdd(uint32_t* address, uint32_t value) {
  return std::exchange(*address, *address + value);
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int byte = 0; byte < 4; ++byte) result |= (bytes >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
  return result;
}

inline float fast_exp2(float x) {
  return x < -126 ? 0 : exp2f(x);
}

inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}

inline unsigned long long __float2ull_rn(float x) {
  return llrintf(x);
}

inline int __clz(uint32_t x) {
  return std::countl_zero(x);
}

inline int __popc(uint32_t x) {
  return std::popcount(x);
}

inline int __ffs(uint32_t x) {
  return __builtin_ffs(x);
}

}  // namespace fastlm::cuda
