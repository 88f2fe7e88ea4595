// Adjacent elements that move as one load or store, and their conversion to and from float.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "cuda/platform.cuh"

namespace fastlm::cuda {

template <class T>
constexpr int kPackSize = 16 / sizeof(T);

template <class To, class From>
__device__ __forceinline__ To same_bits(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// The elements are held as 32-bit words, or the compiler would give each half its own register.
template <class T, int kSize = kPackSize<T>>
struct alignas(std::min<size_t>(16, kSize * sizeof(T))) Pack {
  static constexpr int kWords = kSize * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (std::is_same_v<T, float>) {
      return same_bits<float>(words[index]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return same_bits<float>(index % 2 ? words[index / 2] & 0xFFFF0000 : words[index / 2] << 16);
    } else {
      const __half2 pair = same_bits<__half2>(words[index / 2]);
      return index % 2 ? __high2float(pair) : __low2float(pair);
    }
  }

  __device__ __forceinline__ T element(int index) const {
    if constexpr (std::is_same_v<T, float>) {
      return (*this)[index];
    } else {
      return same_bits<T, uint16_t>(words[index / 2] >> index % 2 * 16);
    }
  }

  // Rounds value(0), value(1), ... to T.
  template <class Value>
  static __device__ __forceinline__ Pack of(Value value) {
    Pack pack;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        pack.words[word] = same_bits<uint32_t, float>(value(word));
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        pack.words[word] = same_bits<uint32_t>(__floats2bfloat162_rn(value(2 * word), value(2 * word + 1)));
      } else {
        pack.words[word] = same_bits<uint32_t>(__floats2half2_rn(value(2 * word), value(2 * word + 1)));
      }
    }
    return pack;
  }

  static __device__ __forceinline__ Pack load(const T* address) {
    Pack pack;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Part loaded = reinterpret_cast<const Part*>(address)[part];
      memcpy(pack.words + 4 * part, &loaded, sizeof(Part));
    }
    return pack;
  }

  static __device__ __forceinline__ Pack load_once(const T* address) {
    return same_bits<Pack>(cuda::load_once(reinterpret_cast<const Part*>(address)));
  }

  __device__ __forceinline__ void store(T* address) const {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Part stored;
      memcpy(&stored, words + 4 * part, sizeof(Part));
      reinterpret_cast<Part*>(address)[part] = stored;
    }
  }

  __device__ __forceinline__ float max() const {
    if constexpr (std::is_same_v<T, float>) {
      return fmaxf(fmaxf((*this)[0], (*this)[1]), fmaxf((*this)[2], (*this)[3]));
    } else {
      using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
      const auto pair = [&](int word) { return same_bits<Pair>(words[word]); };
      const Pair largest = __hmax2(__hmax2(pair(0), pair(1)), __hmax2(pair(2), pair(3)));
      return fmaxf(__low2float(largest), __high2float(largest));
    }
  }

 private:
  using Part = std::conditional_t<kWords == 2, uint2, uint4>;
  static constexpr int kParts = kWords * 4 / sizeof(Part);
};

// Whether every row starts on a 16-byte boundary and is a whole number of packs. True of None.
inline bool is_packed(const Tensor& tensor) {
  if (!tensor) return true;
  const int size = size_of(tensor.dtype);
  int64_t bits = reinterpret_cast<intptr_t>(tensor.data) | tensor.shape[tensor.ndim - 1] * size;
  for (int dimension = 0; dimension + 1 < tensor.ndim; ++dimension) bits |= tensor.stride[dimension] * size;
  return bits % 16 == 0;
}

// Calls body(T{}) with the C++ type of a floating dtype.
template <class Body>
void with_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body(float{});
  if (dtype == DType::bfloat16) return body(__nv_bfloat16{});
  body(__half{});
}

}  // namespace fastlm::cuda
