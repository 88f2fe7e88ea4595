// The product of a few rows and a right side that is read once, where it lies. Bound by memory, so each load
// is matched by a prefetch, and those run through the rows ahead in the order of their addresses.
#include "cpu/product_step.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

class Cursor {
 public:
  Cursor(const void* const* rows, int64_t row_bytes) : rows_(rows), row_bytes_(row_bytes) {}

  // Called for each vector that is read, with its offset in bytes in its row.
  FASTLM_INLINE void keep_up(int64_t read_offset) {
    if (read_offset % cache_line || read_offset >= row_bytes_) return;
    __builtin_prefetch(static_cast<const char*>(*rows_) + offset_);
    offset_ += cache_line;
    if (offset_ < row_bytes_) return;
    offset_ = 0;
    ++rows_;
  }

 private:
  const void* const* rows_;
  const int64_t row_bytes_;
  int64_t offset_ = 0;
};

// One vector from each of `count` rows, as Right lies in a panel. What is past a row's end is zero.
template <class Right, class T, int count>
FASTLM_INLINE void read_vectors(Words (&words)[count], const void* const* rows, int64_t start, int64_t size) {
  constexpr int elements = sizeof(Words) / sizeof(Right);
  const auto read = [&](auto load_one) FASTLM_LAMBDA {
#pragma GCC unroll 16
    for (int row = 0; row < count; ++row)
      words[row] = Words(load_one(static_cast<const T*>(rows[row]) + start));
  };
  const int rest = max<int64_t>(0, min<int64_t>(elements, size - start));
  if constexpr (std::is_same_v<Right, float>) {
    if (rest == elements) return read([](const T* from) FASTLM_LAMBDA { return load(from); });
    read([=](const T* from) FASTLM_LAMBDA { return load(from, Part{rest}); });
  } else {
    if (rest == elements) return read([](const T* from) FASTLM_LAMBDA { return load_bytes<Words>(from); });
    read([=](const T* from) FASTLM_LAMBDA { return load_first_bytes<Words>(from, rest * sizeof(T)); });
  }
}

template <int rows, class T, class Left>
void transposed_patches(const ProductInPlace<Left> product) {
  using Right = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16, float>;
  constexpr int depths_a_word = 4 / sizeof(Right);
  Cursor cursor(product.ahead, product.size * sizeof(T));
  for (int64_t first = 0; first < product.count; first += lanes) {
    for (int64_t run = 0; run < product.size; run += run_depth) {
      Floats sums[rows][1] = {};
      for (int64_t depth = run; depth < min(run + run_depth, product.size); depth += lanes * depths_a_word) {
        Words words[lanes];
        read_vectors<Right, T>(words, product.sources + first, depth, product.size);
        transpose(words);
#pragma GCC unroll 16
        for (int lane = 0; lane < lanes; ++lane) {
          cursor.keep_up(depth * sizeof(T));  // among the arithmetic, which would leave the memory idle
          accumulate(sums, product.left + depth + lane * depths_a_word, product.left_stride,
                     reinterpret_cast<const Right*>(words + lane), 0);
        }
      }
#pragma GCC unroll 8
      for (int row = 0; row < rows; ++row) {
        float* to = product.result + row * product.result_stride + first;
        store(to, run == 0 && !product.adds ? sums[row][0] : load(to) + sums[row][0]);
      }
    }
  }
}

// The sums go back to memory after every few sources, so that those are done with before the next are read.
template <int rows, class T, class Left>
void straight_patches(const ProductInPlace<Left> product) {
  constexpr int vectors = patch_vectors(rows);
  Cursor cursor(product.ahead, product.size * sizeof(T));
  for (int64_t first = 0; first < product.count; first += sources_a_step) {
    for (int64_t column = 0; column < round_up(product.size, panel_width); column += vectors * lanes) {
      Floats sums[rows][vectors];
      const auto for_sums = [&](auto visit) FASTLM_LAMBDA {
#pragma GCC unroll 16
        for (int index = 0; index < rows * vectors; ++index) {
          const int row = index / vectors, vector = index % vectors;
          visit(sums[row][vector], product.result + row * product.result_stride + column + vector * lanes);
        }
      };
      for_sums([=](Floats& sum, float* place) FASTLM_LAMBDA { sum = first ? load(place) : Floats{}; });
#pragma GCC unroll 1
      for (int64_t depth = first; depth < first + sources_a_step; depth += 2) {
        Words pairs[vectors][2];
        const Left* left = product.left + depth;
#pragma GCC unroll 8
        for (int offset = 0; offset < int(vectors * lanes * sizeof(T)); offset += cache_line) {
          cursor.keep_up(column * sizeof(T) + offset);
          cursor.keep_up(column * sizeof(T) + offset);
        }
        if constexpr (std::is_same_v<Left, float>) {
#pragma GCC unroll 8
          for (int vector = 0; vector < vectors; ++vector) {
            read_vectors<float, T>(pairs[vector], product.sources + depth, column + vector * lanes,
                                   product.size);
          }
#pragma GCC unroll 2
          for (int odd = 0; odd < 2; ++odd) {
            Words panel_row[vectors];
#pragma GCC unroll 8
            for (int vector = 0; vector < vectors; ++vector) panel_row[vector] = pairs[vector][odd];
            accumulate(sums, left + odd, product.left_stride, reinterpret_cast<const float*>(panel_row), 0);
          }
        } else {
          read_vectors<T, T>(pairs[0], product.sources + depth, column, product.size);
          const Words panel_row[2] = {pair_up<0>(pairs[0][0], pairs[0][1]),
                                      pair_up<1>(pairs[0][0], pairs[0][1])};
          accumulate(sums, left, product.left_stride, reinterpret_cast<const T*>(panel_row), 0);
        }
      }
      for_sums([](Floats& sum, float* place) FASTLM_LAMBDA { store(place, sum); });
    }
  }
}

}  // namespace

template <class T, class Left>
void multiply_transposed(const ProductInPlace<Left>& product) {
  with_rows(product.rows, [&]<int rows>() { transposed_patches<rows, T>(product); });
}

template <class T, class Left>
void multiply_straight(const ProductInPlace<Left>& product) {
  with_rows(product.rows, [&]<int rows>() { straight_patches<rows, T>(product); });
}

#if !defined(__AMX_BF16__)
template void multiply_transposed<float>(const ProductInPlace<float>&);
template void multiply_transposed<BFloat16>(const ProductInPlace<Operand<BFloat16>>&);
template void multiply_transposed<Float16>(const ProductInPlace<float>&);
template void multiply_straight<float>(const ProductInPlace<float>&);
template void multiply_straight<BFloat16>(const ProductInPlace<Operand<BFloat16>>&);
template void multiply_straight<Float16>(const ProductInPlace<float>&);
#endif

}  // namespace fastlm::cpu::FASTLM_ISA
