// What only sm_90a has: tile copies by the tensor memory accelerator, barriers that count bytes, and products
// by a warpgroup (four warps). The tests' emulator replaces this file.
//
// A tile lies in shared memory as panels of 64 half-precision columns. The hardware permutes each row of a
// panel within its own 128 bytes, so a panel must start on a multiple of 1,024.
#pragma once

#include <cuda.h>

#include "cuda/reduce.cuh"

// Code that uses this file's device functions must be left out for other targets.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define FASTLM_HOPPER
#endif

namespace fastlm::cuda {

using TileMap = CUtensorMap;

// Describes a [B,H,L,D] tensor for copies of `rows` x 64 elements. What lies outside the tensor reads as 0.
TileMap map_tiles(const Tensor& tensor, int rows, Stream stream);

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct PhaseBarrier {
  uint64_t state;

  __device__ __forceinline__ void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Only the parity of `phase` counts. Phase -1 has ended from the start.
  __device__ __forceinline__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
        "@!ended bra AGAIN; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

__device__ __forceinline__ void prefetch_map(const TileMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ __forceinline__ void copy_panel(void* panel, const TileMap& map, int batch, int head, int row,
                                           int column, PhaseBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(panel)),
      "l"(&map), "r"(column), "r"(row), "r"(head), "r"(batch), "r"(shared_address(&barrier))
      : "memory");
}

// Makes this thread's writes to shared memory visible to copies and products.
__device__ __forceinline__ void publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Barriers 1 to 15, over `threads` that either wait or only arrive.
__device__ __forceinline__ void barrier_wait(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Warpgroups trade registers.
template <int kEach>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
}

template <int kEach>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
}

// Products run in the background, in batches. Their registers may be touched only after `await_products`.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void end_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kPending, int kCount>
__device__ __forceinline__ void await_products(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}

// A place in a tile, as the tensor cores name it.
template <class T>
struct TilePlace {
  uint32_t low;

  __device__ __forceinline__ TilePlace(const T* start, int panel_elements)
      : low(warp_uniform(shared_address(start) / 16 | panel_elements * sizeof(T) / 16 << 16)) {}

  __device__ __forceinline__ uint64_t at(int offset) const {
    constexpr uint64_t kPattern = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;  // 128-byte rows, in eights
    return kPattern | static_cast<uint32_t>(low + offset * sizeof(T) / 16);
  }
};

#define FASTLM_8(i)                                                                          \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define FASTLM_32(i) FASTLM_8(i), FASTLM_8(i + 8), FASTLM_8(i + 16), FASTLM_8(i + 24)
#define FASTLM_FIRST_32                                    \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FASTLM_FIRST_64                                                                           \
  FASTLM_FIRST_32                                                                                 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54," \
  "%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FASTLM_WGMMA(shape, operands, ...)                                                            \
  if constexpr (std::is_same_v<T, __half>) {                                                          \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands ";" : __VA_ARGS__);   \
  } else {                                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands ";" : __VA_ARGS__); \
  }

// Both products are 16 deep and 64 rows high, 16 for each warp, and every four sums are one of product.cuh's
// results, 8 columns further on.

// sums (+)= left[64 rows] * right[128 rows] transposed.
template <class T, bool kAdd>
__device__ __forceinline__ void product_with_transpose(float (&sums)[64], uint64_t left, uint64_t right) {
  FASTLM_WGMMA("m64n128k16", "{" FASTLM_FIRST_64 "}, %64, %65, %66, 1, 1, 0, 0", FASTLM_32(0),
               FASTLM_32(32) : "l"(left), "l"(right), "n"(int{kAdd}));
}

// sums += left * right[16 rows], where `left` is two neighbouring results, rounded.
template <class T, int kCount>
__device__ __forceinline__ void product_from_registers(float (&sums)[kCount], const uint32_t (&left)[4],
                                                       uint64_t right) {
  if constexpr (kCount == 32) {
    FASTLM_WGMMA("m64n64k16", "{" FASTLM_FIRST_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1",
                 FASTLM_32(0) : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
  } else {
    FASTLM_WGMMA("m64n128k16", "{" FASTLM_FIRST_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1", FASTLM_32(0),
                 FASTLM_32(32) : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right));
  }
}

#undef FASTLM_8
#undef FASTLM_32
#undef FASTLM_FIRST_32
#undef FASTLM_FIRST_64
#undef FASTLM_WGMMA

}  // namespace fastlm::cuda
