// A running softmax's largest value and sum of exponentials, merged over a warp, a block or a cluster.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace fastlm::cuda {

constexpr float kLog2E = 1.4426950408889634f;

// sum is the total of 2**((x - max) * rate) over some elements x. NaN and +inf make it NaN.
template <class Sum>
struct Normaliser {
  float max = -FLT_MAX;  // not -inf, which could not be subtracted from itself
  Sum sum = 0;

  __device__ __forceinline__ float weight(float x, float rate) const { return fast_exp2((x - max) * rate); }

  __device__ __forceinline__ void raise_max(float to, float rate) {
    sum *= fast_exp2((max - to) * rate);
    max = to;
  }

  template <class T, int kCount>
  __device__ __forceinline__ void add(const Pack<T> (&packs)[kCount], float rate) {
    float largest = max;
#pragma unroll
    for (int index = 0; index < kCount; ++index) largest = fmaxf(largest, packs[index].max());
    raise_max(largest, rate);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      float part = 0;
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) part += weight(packs[index][i], rate);
      sum += part;
    }
  }

  __device__ __forceinline__ void merge_warp(float rate) {
    raise_max(warp_max(max), rate);
    sum = warp_sum(sum);
  }

  struct Scratch {
    Normaliser warps[kWarp];
    Normaliser block;
  };

  // Over the threads along x, in all blocks of the cluster. With several blocks, another cluster barrier must
  // pass before this block ends, for the others read its scratch.
  __device__ __forceinline__ void merge_row(float rate, int blocks, Scratch& scratch) {
    merge_warp(rate);
    if (warp_count() > 1) {
      if (lane_index() == 0) scratch.warps[warp_index()] = *this;
      __syncthreads();
      *this = lane_index() < warp_count() ? scratch.warps[lane_index()] : Normaliser{};
      merge_warp(rate);
    }
    if (blocks > 1) {
      if (threadIdx.x == 0) scratch.block = *this;
      cluster_sync(blocks);
      *this = lane_index() < blocks ? *in_block(&scratch.block, lane_index()) : Normaliser{};
      merge_warp(rate);
    }
  }
};

}  // namespace fastlm::cuda
