// The one matrix product under attention and the linear layer: a few rows times some panels (see calls.h),
// accumulated in float32. Each result is summed along the depth in an order that no other row or column
// affects, so a row gets the same bits alone as in any batch.
#pragma once

#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {

#if defined(__AVX512BF16__)
inline constexpr bool multiplies_bfloat16 = true;
#else
inline constexpr bool multiplies_bfloat16 = false;
#endif

// What the left side of a product is stored as, for data of type T.
template <class T>
using Operand = std::conditional_t<multiplies_bfloat16 && std::is_same_v<T, BFloat16>, BFloat16, float>;

// The most rows of one product. Its left side and its result must have room for this many.
inline constexpr int tile_rows = 32;

// Multiply-adds in a cycle, roughly.
#if defined(__AMX_BF16__)
inline double product_rate(DType dtype) {
  return dtype == DType::bfloat16 ? 256 : 2 * lanes;
}
#else
inline double product_rate(DType) {
  return 2 * lanes;
}
#endif

// A row stride that is an odd number of cache lines, so that a tile's rows fall into different cache sets.
template <class T>
int64_t spread_stride(int64_t width) {
  return (divide_up(width * sizeof(T), cache_line) | 1) * cache_line / sizeof(T);
}

// Where a panel keeps the element (depth, column).
template <class T>
FASTLM_INLINE int64_t panel_index(int64_t depth, int64_t column) {
  if constexpr (std::is_same_v<T, BFloat16>) return (depth / 2 * panel_width + column) * 2 + depth % 2;
  return depth * panel_width + column;
}

// Memory that a product asks for as it goes: `rate` bytes for each step_bytes of panel that it reads.
inline constexpr int step_bytes = 2 * cache_line;
struct Prefetch {
  uintptr_t next = 0;
  int rate = 0;  // at most step_bytes
};

// result[rows][panels * panel_width] = left[rows][depth] times each panel. Both sides are padded with zeros
// to a multiple of depth_step.
template <class Left, class Right>
struct Product {
  const Left* left;
  int64_t left_stride;
  const Right* right;
  int64_t panel_stride;
  float* result;
  int64_t result_stride;
  int rows, panels;
  int64_t depth;
};

// Readies this thread for products of up to `rows` rows, for as long as it lives.
template <class Left>
class Multiplier {
 public:
  explicit Multiplier(int64_t rows);
  ~Multiplier();

  // How many times the products of this many rows, a tile at a time, read each byte of a panel.
  static int64_t passes(int64_t rows);

  template <class Right>
  void operator()(const Product<Left, Right>& product, Prefetch* prefetch = nullptr) const;
};

}  // namespace fastlm::cpu::FASTLM_ISA
