// Where one sequence's keys lie, contiguous or paged, and the rotation and storing of its newest tokens.
#pragma once

#include "cuda/pack.cuh"

namespace fastlm::cuda {

// Offsets, in elements, of a key's rows in k and v.
struct KeySlot {
  int64_t k = -1, v = -1;

  __device__ __forceinline__ explicit operator bool() const { return k >= 0; }
};

struct SequenceKeys {
  const Tensor &k, &v;
  const AttentionOptions& options;
  const int sequence, head;
  int length;
  bool broken;  // a length, page or position was out of range, so the result must be NaN

  __device__ __forceinline__ SequenceKeys(const Tensor& k, const Tensor& v, const AttentionOptions& options,
                                          int sequence, int head)
      : k(k), v(v), options(options), sequence(sequence), head(head) {
    const int capacity = k.shape[2] * (options.page_table ? options.page_table.shape[1] : 1);
    length = options.key_lengths ? *options.key_lengths.at<int32_t>(sequence) : capacity;
    broken = length < 0 || length > capacity;
    if (broken) length = 0;
  }

  // Empty if the key mask hides the key or its page does not exist.
  __device__ __forceinline__ KeySlot slot(int position) {
    int page = sequence;
    if (options.page_table) {
      const uint32_t page_size = k.shape[2];
      page = *options.page_table.at<int32_t>(sequence, position / page_size);
      position %= page_size;
      if (page < 0 || page >= k.shape[0]) {
        broken = true;
        return {};
      }
    } else if (options.key_mask && !*options.key_mask.at<bool>(sequence, position)) {
      return {};
    }
    return {page * k.stride[0] + head * k.stride[1] + position * k.stride[2],
            page * v.stride[0] + head * v.stride[1] + position * v.stride[2]};
  }
};

// The pack at `column` of a query's or key's row, rotated to `position` if the update has tables.
template <class T, int kHeadSize>
__device__ __forceinline__ Pack<T> load_rotated(const T* row, int column, int position,
                                                const CacheUpdate& update) {
  constexpr int kHalf = kHeadSize / 2;
  using Angles = Pack<float, kPackSize<T>>;
  const Pack<T> own = Pack<T>::load(row + column);
  if (!update.cos) return own;
  const Pack<T> partner = Pack<T>::load(row + (column ^ kHalf));
  if (position < 0 || position >= update.cos.shape[0]) return {};
  const Angles cos = Angles::load(update.cos.at<float>(position) + column % kHalf);
  const Angles sin = Angles::load(update.sin.at<float>(position) + column % kHalf);
  const float sign = column < kHalf ? -1 : 1;
  return Pack<T>::of([&](int i) { return own[i] * cos[i] + sign * partner[i] * sin[i]; });
}

// The block stores those new tokens whose positions lie in [begin, end).
template <class T, int kHeadSize>
__device__ __forceinline__ void append_tokens(SequenceKeys& keys, const CacheUpdate& update, int begin,
                                              int end) {
  constexpr int kPacks = kHeadSize / kPackSize<T>;
  const int tokens = update.k.shape[2];
  // From the last thread down, for the first ones are busy with the queries.
  for (int index = blockDim.x - 1 - threadIdx.x; index < tokens * kPacks; index += blockDim.x) {
    const int token = index / kPacks;
    const int column = index % kPacks * kPackSize<T>;
    const int position = keys.length - tokens + token;
    if (position < begin || position >= end) continue;
    const Pack<T> value = Pack<T>::load(update.v.at<T>(keys.sequence, keys.head, token) + column);
    const T* key_row = update.k.at<T>(keys.sequence, keys.head, token);
    const Pack<T> key = load_rotated<T, kHeadSize>(key_row, column, position, update);
    if (const KeySlot slot = keys.slot(position)) {
      key.store(keys.k.at<T>() + slot.k + column);
      value.store(keys.v.at<T>() + slot.v + column);
    }
  }
}

}  // namespace fastlm::cuda
