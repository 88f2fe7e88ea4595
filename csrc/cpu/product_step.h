// One step of a product in vector registers. Every inner loop takes the same steps in the same order, so all
// give the same bits.
#pragma once

#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA {

// The columns from `column` on, of one of the depths in a panel's row.
template <class Right>
FASTLM_INLINE Floats load_depth(const Right* panel_row, int depth, int column) {
  if constexpr (std::is_same_v<Right, BFloat16>) {
    const Words pairs = load_bytes<Words>(panel_row + 2 * column);
    return Floats(depth == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  } else {
    return load(panel_row + depth * panel_width + column);
  }
}

template <int rows, int vectors, class Right>
FASTLM_INLINE void accumulate(Floats (&sums)[rows][vectors], const float* left, int64_t stride,
                              const Right* panel_row, int column) {
#pragma GCC unroll 2
  for (int depth = 0; depth < int(4 / sizeof(Right)); ++depth) {
    Floats right[vectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < vectors; ++vector)
      right[vector] = load_depth(panel_row, depth, column + vector * lanes);
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row) {
      const Floats factor = splat(left[row * stride + depth]);
#pragma GCC unroll 8
      for (int vector = 0; vector < vectors; ++vector) {
        sums[row][vector] = fma(factor, right[vector], sums[row][vector]);
      }
    }
  }
}

#if defined(__AVX512BF16__)
template <int rows, int vectors>
FASTLM_INLINE void accumulate(Floats (&sums)[rows][vectors], const BFloat16* left, int64_t stride,
                              const BFloat16* panel_row, int column) {
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    const Words pair = Words{} + load_bytes<uint32_t>(left + row * stride);
#pragma GCC unroll 2
    for (int vector = 0; vector < vectors; ++vector) {
      const Words right = load_bytes<Words>(panel_row + 2 * (column + vector * lanes));
      sums[row][vector] = _mm512_dpbf16_ps(sums[row][vector], __m512bh(pair), __m512bh(right));
    }
  }
}
#endif

// Few rows make up for it with wide patches.
constexpr int patch_vectors(int rows) {
  const int whole = panel_width / lanes;
  return rows == 1 ? whole : rows == 2 && whole >= 4 ? 4 : 2;
}

// Calls body<rows>().
template <int most = patch_rows, class Body>
FASTLM_INLINE void with_rows(int rows, Body body) {
  if (rows == most) return body.template operator()<most>();
  if constexpr (most > 1) with_rows<most - 1>(rows, body);
}

}  // namespace fastlm::cpu::FASTLM_ISA
