// Finds, with no sort, where a row's values in falling order reach a given total weight.
//
// Each pass adds the weights of the values still in question to a histogram over their bit patterns, and
// narrows the question to the bin where the total is reached. Half precision takes at most two passes and
// float32 three. Weights are integers, so the order of the atomic additions changes nothing.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace fastlm::cuda {

using Weight = unsigned long long;

// Integers in the order of T's values, with 0 for both zeros.
template <class T>
struct Order {
  static constexpr int kSpareBits = std::is_same_v<T, float> ? 0 : std::is_same_v<T, __half> ? 13 : 16;

  static __device__ __forceinline__ int key(float value) {
    const int magnitude = (same_bits<int>(value) & 0x7FFFFFFF) >> kSpareBits;
    return value < 0 ? -magnitude : magnitude;
  }

  static __device__ __forceinline__ float value(int key) {
    const float magnitude = same_bits<float>(abs(key) << kSpareBits);
    return key < 0 ? -magnitude : magnitude;
  }
};

constexpr int kGroupBins = 2 * kWarp;  // a warp searches a group's bins, or all the groups, two to a lane
constexpr int kAtOnce = 4;             // values that a thread adds to the histogram together
constexpr int kBinBits = 12;
constexpr int kBins = 1 << kBinBits;

// The value at which a total is reached, and how much of that total the larger values leave.
struct Crossing {
  float value;
  Weight remaining;
};

struct alignas(16) Histogram {
  // Shared memory adds only 32 bits natively. The high word is rarely touched.
  uint32_t low[kBins];
  uint32_t high[kBins];
  Weight groups[kGroupBins];
  int found_bin;  // -1 if the total is never reached
  Weight found_remaining;

  __device__ __forceinline__ void clear() {
    for (int bin = 4 * threadIdx.x; bin < kBins; bin += 4 * blockDim.x) {
      *reinterpret_cast<uint4*>(low + bin) = {};
      *reinterpret_cast<uint4*>(high + bin) = {};
    }
  }

  // All the additions start before the first is waited for.
  __device__ __forceinline__ void add(const int (&bins)[kAtOnce], const Weight (&weights)[kAtOnce]) {
    uint32_t carried[kAtOnce], any_carried = 0;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      carried[i] = (weights[i] + atomicAdd(low + bins[i], static_cast<uint32_t>(weights[i]))) >> 32;
      any_carried |= carried[i];
    }
    if (!any_carried) return;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) atomicAdd(high + bins[i], carried[i]);
  }

  __device__ __forceinline__ Weight operator[](int bin) const { return Weight{high[bin]} << 32 | low[bin]; }

  __device__ __forceinline__ void sum_groups() {
    constexpr int kLanes = kGroupBins / 4;
    for (int bin = 4 * threadIdx.x; bin < kBins; bin += 4 * blockDim.x) {
      const Weight sum =
          warp_sum<kLanes>((*this)[bin] + (*this)[bin + 1] + (*this)[bin + 2] + (*this)[bin + 3]);
      if (threadIdx.x % kLanes == 0) groups[bin / kGroupBins] = sum;
    }
  }

  // One warp: the first of kGroupBins entries, summed over the cluster, at which `remaining` is used up.
  template <class Entry>
  __device__ __forceinline__ int search(int blocks, Weight& remaining, Entry entry) const {
    Weight even = 0, odd = 0;
#pragma unroll
    for (int rank = 0; rank < kMaxCluster; ++rank) {
      if (rank >= blocks) continue;
      const Histogram& peer = blocks == 1 ? *this : *in_block(this, rank);
      even += entry(peer, 2 * lane_index());
      odd += entry(peer, 2 * lane_index() + 1);
    }
    const Weight through = warp_scan(even + odd);
    const int lane = __ffs(__ballot_sync(kAllLanes, through >= remaining)) - 1;
    if (lane < 0) return -1;
    const bool is_odd = through - odd < remaining;
    remaining -= __shfl_sync(kAllLanes, through - odd - (is_odd ? 0 : even), lane);
    return 2 * lane + __shfl_sync(kAllLanes, int{is_odd}, lane);
  }

  __device__ __forceinline__ void find(int blocks, Weight remaining) {
    int bin = search(blocks, remaining, [](const Histogram& peer, int group) { return peer.groups[group]; });
    if (bin >= 0) {
      const int first = bin * kGroupBins;
      bin = first + search(blocks, remaining, [&](const Histogram& peer, int i) { return peer[first + i]; });
    }
    if (lane_index() == 0) {
      found_bin = bin;
      found_remaining = remaining;
    }
  }
};

// Searches the values from `largest` down to about `floor`; if they weigh less than `total`, the crossing
// lies just below them. for_each(least, visit) visits at least those of this thread's packs that reach
// `least`, and weigh(-inf) is 0.
template <class T, class ForEach, class Weigh>
__device__ __forceinline__ Crossing select(ForEach for_each, Weigh weigh, float largest, float floor,
                                           Weight total, int blocks, Histogram& histogram) {
  int top = Order<T>::key(largest);
  int bottom = max(Order<T>::key(floor) - 1, Order<T>::key(-FLT_MAX));
  while (true) {
    const uint32_t span = static_cast<uint32_t>(top) - bottom;
    const int shift = max(0, 32 - __clz(span) - kBinBits);
    histogram.clear();
    __syncthreads();
    for_each(Order<T>::value(bottom), [&](const Pack<T>& pack) {
#pragma unroll
      for (int first = 0; first < kPackSize<T>; first += kAtOnce) {
        int bins[kAtOnce];
        Weight weights[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          // A value that is out of question adds 0, in the lane's own bank: that costs less than a branch.
          const uint32_t below_top = static_cast<uint32_t>(top) - Order<T>::key(pack[first + i]);
          bins[i] = below_top <= span ? below_top >> shift : lane_index();
          weights[i] = weigh(below_top <= span ? pack[first + i] : -INFINITY);
        }
        histogram.add(bins, weights);
      }
    });
    __syncthreads();
    histogram.sum_groups();
    cluster_sync(blocks);
    if (warp_index() == 0) histogram.find(blocks, total);
    cluster_sync(blocks);
    if (histogram.found_bin < 0) return {Order<T>::value(bottom - 1), 0};
    total = histogram.found_remaining;
    const uint32_t skipped = static_cast<uint32_t>(histogram.found_bin) << shift;
    top = static_cast<uint32_t>(top) - skipped;
    if (shift == 0) return {Order<T>::value(top), total};
    bottom = top - min(span - skipped, (1u << shift) - 1);
  }
}

}  // namespace fastlm::cuda
