// What softmax and sampling share: a row of logits read in aligned packs, and its temperature.
#pragma once

#include "cuda/pack.cuh"

namespace fastlm::cuda {

// Packs are cut at 16-byte boundaries of memory, so the first and last may reach outside the row (GPT-2's
// rows of 50,257 all do). Those elements read as -inf and are never touched.
template <class T>
struct LogitRow {
  static constexpr int kSize = kPackSize<T>;
  const T* start;
  int width;
  int lead;  // elements between the boundary before the row and its start

  __device__ __forceinline__ LogitRow(const Tensor& logits, int64_t row)
      : start(logits.at<T>(row)),
        width(logits.shape[1]),
        lead(reinterpret_cast<uintptr_t>(start) / sizeof(T) % kSize) {}

  __device__ __forceinline__ int packs() const { return ceil_div(lead + width, kSize); }
  __device__ __forceinline__ int column(int pack) const { return pack * kSize - lead; }
  __device__ __forceinline__ bool holds(int column) const { return column >= 0 && column < width; }
  __device__ __forceinline__ bool holds_pack(int pack) const {
    return column(pack) >= 0 && column(pack) + kSize <= width;
  }

  // Loads the packs first, first + step, ...; those from `end` on are -inf.
  template <int kCount>
  __device__ __forceinline__ void load(Pack<T> (&loaded)[kCount], int first, int step, int end) const {
    const int whole_end = min(end, (lead + width) / kSize);
    const bool cut_short = first == 0 && lead > 0;
    const T* place = start + column(first);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const int pack = first + index * step;
      loaded[index] = Pack<T>::of([](int) { return -INFINITY; });
      if (pack < whole_end && (index > 0 || !cut_short)) loaded[index] = Pack<T>::load(place);
      place += step * kSize;
    }
    // The edges come last, so that the loads above are all in flight at once.
    if (cut_short) load_edge(loaded[0], -lead);
    if (whole_end == end || whole_end < first || whole_end >= first + kCount * step) return;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (first + index * step == whole_end) load_edge(loaded[index], column(whole_end));
    }
  }

 private:
  // Elements are shifted in one at a time, which costs the common path few registers and little code.
  __device__ __forceinline__ void load_edge(Pack<T>& pack, int first) const {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
#pragma unroll 1
    for (int column = first; column < first + kSize; ++column) {
      const uint32_t latest = same_bits<Bits>(holds(column) ? start[column] : static_cast<T>(-INFINITY));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const uint64_t above = word < 3 ? pack.words[word + 1] : latest;
        pack.words[word] = (above << 32 | pack.words[word]) >> 8 * sizeof(T);
      }
    }
  }
};

// factor / temperature, kept finite and above 0 so that it never turns 0 or -inf into NaN.
__device__ __forceinline__ float over_temperature(float factor, float temperature) {
  return fminf(fmaxf(factor / temperature, FLT_MIN), FLT_MAX);
}

}  // namespace fastlm::cuda
