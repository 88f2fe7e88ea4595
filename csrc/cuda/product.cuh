// A warp's product of a 16-row matrix and an 8-column one, fed straight from registers.
//
// Lane l belongs to group l / 4, as member l % 4. It gives elements of rows `group` (upper) and `group + 8`
// (lower) and of column `group`. Which depths they come from is free, as long as that depends on the member
// alone, so 16 adjacent bytes of a row can go from global memory to the tensor cores with no rearranging.
// The lane receives sums[0..1] for the upper row and sums[2..3] for the lower, in column 2 * member and the
// next.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace fastlm::cuda {

constexpr int kTileRows = 16;
constexpr int kTileColumns = 8;
constexpr int kMembers = 4;

__device__ __forceinline__ int group_index() {
  return lane_index() / kMembers;
}

__device__ __forceinline__ int member_index() {
  return lane_index() % kMembers;
}

template <class T, int kSize>
__device__ __forceinline__ void add_product(float (&sums)[4], const Pack<T, kSize>& upper,
                                            const Pack<T, kSize>& lower, const Pack<T, kSize>& column) {
  if constexpr (std::is_same_v<T, float>) {
    // Tensor cores would round float32 to TF32, so the lanes pass the operands round instead.
    float part[4] = {};
#pragma unroll 1
    for (int member = 0; member < kMembers; ++member) {
      const int row_lane = group_index() * kMembers + member;
      const int column_lane = 2 * member_index() * kMembers + member;
#pragma unroll
      for (int depth = 0; depth < kSize; ++depth) {
        const float above = __shfl_sync(kAllLanes, upper[depth], row_lane);
        const float below = __shfl_sync(kAllLanes, lower[depth], row_lane);
        const float left = __shfl_sync(kAllLanes, column[depth], column_lane);
        const float right = __shfl_sync(kAllLanes, column[depth], column_lane + kMembers);
        part[0] += above * left;
        part[1] += above * right;
        part[2] += below * left;
        part[3] += below * right;
      }
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) sums[index] += part[index];
  } else {
#pragma unroll
    for (int word = 0; word < kSize / 2; word += 2) {
      const auto pair = [&](const auto& pack) { return uint2{pack.words[word], pack.words[word + 1]}; };
      tensor_core_product<T>(sums, pair(upper), pair(lower), pair(column));
    }
  }
}

}  // namespace fastlm::cuda
