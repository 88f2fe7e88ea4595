// Lays operands out for the product, from wherever their rows lie, a square of 32 by 32 elements at a time.
#pragma once

#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA {

static_assert(panel_width == depth_step && panel_width == tile_rows);
inline constexpr int square_side = panel_width;
inline constexpr int square_size = square_side * square_side;

// The elements from `start` on of square_side rows, each `size` long. Past that they read as zero.
struct Square {
  const void* const* rows;
  int64_t start, size;
};

// A Pace is told how many elements have been read, so that it can prefetch in step.
struct NoPace {
  FASTLM_INLINE void advance(int) {}
};
inline constexpr int rows_a_pace = 4;

template <class T, class Laid>
FASTLM_INLINE Words read_square(Square square, int row, int offset) {
  const T* from = static_cast<const T*>(square.rows[row]) + square.start + offset;
  return std::is_same_v<Laid, float> ? Words(load(from)) : load_bytes<Words>(from);
}

// The rows become columns. A pair of bfloat16 moves as one word.
template <class T, class Laid, class Pace>
FASTLM_INLINE void transpose_square(Square square, Laid* step, Pace& pace) {
  constexpr int per_vector = sizeof(Words) / sizeof(Laid);
#pragma GCC unroll 1
  for (int row = 0; row < square_side; row += lanes) {
#pragma GCC unroll 1
    for (int depth = 0; depth < square_side; depth += per_vector) {
      Words words[lanes];
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane) {
        if (lane % rows_a_pace == 0) pace.advance(rows_a_pace * per_vector);
        words[lane] = read_square<T, Laid>(square, row + lane, depth);
      }
      transpose(words);
      Laid* to = step + panel_index<Laid>(depth, row);
#pragma GCC unroll 16
      for (int lane = 0; lane < lanes; ++lane)
        store_bytes(to + lane * panel_row_bytes / sizeof(Laid), words[lane]);
    }
  }
}

template <class T, class Laid, class Pace>
FASTLM_INLINE void copy_square(Square square, Laid* step, Pace& pace) {
  constexpr int per_vector = sizeof(Words) / sizeof(Laid);
  constexpr bool pairs = !std::is_same_v<Laid, float>;
  static_assert(!pairs || per_vector == panel_width);
#pragma GCC unroll 1
  for (int row = 0; row < square_side; row += 2) {
    if (row % rows_a_pace == 0) pace.advance(rows_a_pace * panel_width);
    for (int column = 0; column < panel_width; column += per_vector) {
      const Words even = read_square<T, Laid>(square, row, column);
      const Words odd = read_square<T, Laid>(square, row + 1, column);
      Laid* to = step + row * panel_width + column;
      store_bytes(to, pairs ? pair_up<0>(even, odd) : even);
      store_bytes(to + panel_width, pairs ? pair_up<1>(even, odd) : odd);
    }
  }
}

// One depth_step of a panel, from its float32 form.
template <class Stored>
FASTLM_INLINE void store_step(Stored* step, const float* from) {
  if constexpr (std::is_same_v<Stored, Triple>) {
    split_step(from, step);
  } else if constexpr (std::is_same_v<Stored, float>) {
    convert_row(step, from, square_size);
  } else {
    for (int index = 0; index < square_size; index += 2 * panel_width) {
      for (int column = 0; column < panel_width; column += lanes) {
        const Floats even = load(from + index + column);
        const Floats odd = load(from + index + panel_width + column);
        store_two(step + index + 2 * column, zip<0>(even, odd), zip<1>(even, odd));
      }
    }
  }
}

// What a square is first laid out as. A Triple is split afterwards.
template <class Stored>
using LaidAs = std::conditional_t<std::is_same_v<Stored, Triple>, float, Stored>;

enum class RowsAre { columns, depths };

// One depth_step of a panel. Rows that end within the square are first copied and padded with zeros.
template <RowsAre rows_are, class T, class Stored, class Pace = NoPace>
FASTLM_INLINE void lay_square(Square square, Stored* step, Pace&& pace = {}) {
  alignas(cache_line) char padded[square_side][square_side * sizeof(T)];
  const void* padded_rows[square_side];
  if (square.size - square.start < square_side) {
    const int bytes = (square.size - square.start) * sizeof(T);
    fill_zeros(padded, square_side);
    for (int row = 0; row < square_side; ++row) {
      const char* from = static_cast<const char*>(square.rows[row]) + square.start * sizeof(T);
      for (int byte = 0; byte < bytes; byte += sizeof(Words)) {
        store_bytes(padded[row] + byte,
                    load_first_bytes<Words>(from + byte, min<int>(sizeof(Words), bytes - byte)));
      }
      padded_rows[row] = padded[row];
    }
    square = {padded_rows, 0, square_side};
  }
  const auto lay = [&](LaidAs<Stored>* to) FASTLM_LAMBDA {
    if constexpr (rows_are == RowsAre::columns) {
      transpose_square<T>(square, to, pace);
    } else {
      copy_square<T>(square, to, pace);
    }
  };
  if constexpr (std::is_same_v<Stored, Triple>) {
    alignas(cache_line) float staging[square_size];
    lay(staging);
    store_step(step, staging);
  } else {
    lay(step);
  }
}

// The square's columns become one depth_step of the left side's rows.
template <class T, class Left>
void lay_left_square(Square square, Left* left, int64_t stride) {
  alignas(cache_line) float turned[square_size];
  lay_square<RowsAre::columns, T>(square, turned);
  for (int row = 0; row < square_side; ++row)
    lay_row<Left>(left + row * stride, turned + row * square_side, square_side);
}

}  // namespace fastlm::cpu::FASTLM_ISA
