// A product so shallow that it is bound by writing its result. The sums go from registers straight to the
// output, a patch of rows at a time from left to right. They have the bits of any other product's.
#pragma once

#include "cpu/product_step.h"

namespace fastlm::cpu::FASTLM_ISA {

// out[rows][columns] = left[rows][depth] times the panels, plus the bias. `left` has room for whole patches.
template <class Stored, class T, class Out>
struct ShallowProduct {
  const Stored* left;
  int64_t left_stride;
  const Stored* panels;
  int64_t panel_size;
  const T* bias;  // or null
  Out* out;
  int64_t out_stride;
  int64_t rows, columns, depth;
  bool adds;

  void run() const {
    const ShallowProduct product = *this;  // a copy, which no store can change
    for (int64_t row = 0; row < rows; row += patch_rows) {
      int64_t column = 0;
      for (; column + 2 * lanes <= columns; column += 2 * lanes) product.patch<2>(row, column, Whole());
      if (columns - column > lanes) {
        product.patch<2>(row, column, Part{int(columns - column - lanes)});
      } else if (column < columns) {
        product.patch<1>(row, column, Part{int(columns - column)});
      }
    }
  }

  // `last` is the extent of its last vector.
  template <int vectors, class Extent>
  FASTLM_INLINE void patch(int64_t first, int64_t column, Extent last) const {
    Floats sums[patch_rows][vectors] = {};
    const Stored* panel = panels + column / panel_width * panel_size;
    for (int64_t step = 0; step < depth; step += 4 / sizeof(Stored)) {
      accumulate(sums, left + first * left_stride + step, left_stride, panel + step * panel_width,
                 column % panel_width);
    }
    const auto write = [&](int row, int vector, auto extent) FASTLM_LAMBDA {
      Out* to = out + (first + row) * out_stride + column + vector * lanes;
      const Floats y = sums[row][vector] + (bias ? load(bias + column + vector * lanes, extent) : Floats{});
      store(to, adds ? y + load(to, extent) : y, extent);
    };
#pragma GCC unroll 8
    for (int row = 0; row < patch_rows; ++row) {
      if (first + row >= rows) break;
      if (vectors == 2) write(row, 0, Whole());
      write(row, vectors - 1, last);
    }
  }
};

}  // namespace fastlm::cpu::FASTLM_ISA
