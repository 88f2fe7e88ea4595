// A view of a torch tensor that knows neither torch nor Python, and the checks that entry points make on it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>

#ifdef __CUDACC__
#define FASTLM_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that no copy compiled for a wide instruction set is shared with a narrower one.
#define FASTLM_INLINE inline __attribute__((always_inline))
#endif

namespace fastlm {

enum class DType : uint8_t { none, float32, bfloat16, float16, int32, int64, boolean };

FASTLM_INLINE int size_of(DType dtype) {
  if (dtype == DType::bfloat16 || dtype == DType::float16) return 2;
  return dtype == DType::int64 ? 8 : dtype == DType::boolean ? 1 : 4;
}

// Strides count elements. A dimension of size 1 has stride 0, so it broadcasts. None has DType::none.
struct Tensor {
  void* data = nullptr;
  int64_t shape[4] = {};
  int64_t stride[4] = {};
  int16_t device = -1;  // the CUDA device, or -1 for the CPU
  int8_t ndim = 0;
  DType dtype = DType::none;

  FASTLM_INLINE explicit operator bool() const { return dtype != DType::none; }

  FASTLM_INLINE bool is_floating() const {
    return dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
  }

  template <class T>
  FASTLM_INLINE T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + i * stride[0] + j * stride[1] + k * stride[2];
  }

  // Whether it has this dtype and shape, with adjacent elements along the last dimension.
  FASTLM_INLINE bool is(DType expected, std::initializer_list<int64_t> sizes) const {
    if (dtype != expected || ndim != static_cast<int>(sizes.size())) return false;
    int dimension = 0;
    bool is_empty = false;
    for (int64_t size : sizes) {
      if (shape[dimension++] != size) return false;
      is_empty |= size == 0;
    }
    return is_empty || shape[ndim - 1] == 1 || stride[ndim - 1] == 1;
  }
};

// What fastlm/backends/contract.py calls a stack of rows.
struct Rows : Tensor {};

// A kernel has no code for this call; Python sees fastlm.backends.contract.Declined and tries the next.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline void decline_unless(bool holds, const char* reason) {
  if (!holds) throw Declined(reason);
}

}  // namespace fastlm
