// Sums, maxima and scans over a warp, a block or a cluster. Every thread takes part, in a fixed order.
#pragma once

#include "cuda/platform.cuh"

namespace fastlm::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

__device__ __forceinline__ int lane_index() {
  return threadIdx.x % kWarp;
}

__device__ __forceinline__ int warp_index() {
  return threadIdx.x / kWarp;
}

__device__ __forceinline__ int warp_count() {
  return blockDim.x / kWarp;
}

// The first lane's value. The compiler then knows that the warp agrees on it, and keeps it once.
__device__ __forceinline__ int warp_uniform(int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// Over each run of kLanes lanes.
template <int kLanes = kWarp, class Value>
__device__ __forceinline__ Value warp_sum(Value value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kLanes = kWarp>
__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum over this lane and those before it.
template <class Value>
__device__ __forceinline__ Value warp_scan(Value value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Value earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum over this thread's team, a run of `warps` warps. Each call needs its own scratch.
__device__ __forceinline__ float team_sum(float value, int warps, float (&scratch)[kWarp]) {
  value = warp_sum(value);
  if (warps == 1) return value;
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  return warp_sum(lane_index() < warps ? scratch[warp_index() / warps * warps + lane_index()] : 0.0f);
}

__device__ __forceinline__ void cluster_sync(int blocks) {
  if (blocks == 1) return __syncthreads();
  cluster_arrive();
  cluster_wait();
}

}  // namespace fastlm::cuda
