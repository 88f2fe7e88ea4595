// Everything that only real hardware can do: launching, clusters, cache hints and tensor cores. The tests'
// emulator replaces this file and platform.cu, and runs the rest of this folder on the CPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/launch.h"

namespace fastlm::cuda {

void launch_untyped(const void* kernel, const Grid& grid, Stream stream, void* arguments);

// Launches on the stream's device, and throws if that fails. The kernel must call `await_inputs` before it
// reads or writes global memory.
template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, Stream stream, Arguments arguments) {
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, stream, &arguments);
}

// Waits until the work before this kernel in the stream has ended and is visible. Meanwhile it reads each
// cache line of the arguments, which would otherwise miss one after another once the wait is over.
template <class Arguments>
__device__ __forceinline__ void await_inputs(const Arguments& call) {
#if __CUDA_ARCH__ >= 900
  uint32_t mixed = 0;
#pragma unroll
  for (int word = 0; word < sizeof(Arguments) / 4; word += 16) {
    mixed ^= reinterpret_cast<const uint32_t*>(&call)[word];
  }
  if (mixed == 0x9E3779B9) __nanosleep(0);  // a use that the compiler cannot drop
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel in the stream start, and run up to its own `await_inputs`.
__device__ __forceinline__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ __align__(1024) uint4 block_memory[];
  return *reinterpret_cast<Layout*>(block_memory);
}

// Where block `rank` of this cluster keeps the same piece of shared memory.
template <class T>
__device__ __forceinline__ const T* in_block(const T* local, int rank) {
#if __CUDA_ARCH__ >= 900
  // Volatile, or every block's address is worked out early and then takes up registers.
  const T* mapped;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(local), "r"(rank));
  return mapped;
#else
  return local;
#endif
}

// The two halves of a barrier over the cluster, for launches whose clusters have several blocks. Where the
// toolkit can, it orders shared memory alone, which spares a fence over the whole GPU.
__device__ __forceinline__ void cluster_arrive() {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                   : "memory");
#elif __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

// Arrives only to say that this thread has finished reading other blocks, so it need not publish anything.
__device__ __forceinline__ void cluster_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ __forceinline__ void cluster_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Starts bringing memory into L2. It is only a hint, so it may come before `await_inputs`. The address and
// the size are multiples of 16.
__device__ __forceinline__ void prefetch(const void* address, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Loads 8 or 16 bytes that will not be read again, so the caches drop them first.
template <class Words>
__device__ __forceinline__ Words load_once(const Words* address) {
  return __ldcs(address);
}

// Hides a word's origin from the compiler, which then cannot keep in registers what it derived from it
// before.
__device__ __forceinline__ void forget_origin(uint32_t& word) {
  asm volatile("" : "+r"(word));
}

// 2**x to two units in the last place; results below 2**-126 are 0.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The tensor cores' 16 x 16 by 16 x 8 product; product.cuh gives the layout.
template <class T>
__device__ __forceinline__ void tensor_core_product(float (&sums)[4], uint2 upper, uint2 lower,
                                                    uint2 column) {
#define FASTLM_MMA(types)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(column.x), "r"(column.y))
  if constexpr (std::is_same_v<T, __half>) {
    FASTLM_MMA("f16.f16");
  } else {
    FASTLM_MMA("bf16.bf16");
  }
#undef FASTLM_MMA
}

}  // namespace fastlm::cuda
