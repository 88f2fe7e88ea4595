// The one matrix product under attention and the linear layer: a few rows times a panel (see calls.h),
// accumulated in float32. Each result is summed along the depth in an order that no other row or column
// affects, so a row gets the same bits alone as in any batch.
#pragma once

#include "cpu/coding.h"
#include "cpu/elements.h"
#include "cpu/prefetch.h"

namespace fastlm::cpu::FASTLM_ISA {

#if defined(__AVX512BF16__)
inline constexpr bool multiplies_bfloat16 = true;
#else
inline constexpr bool multiplies_bfloat16 = false;
#endif

#if defined(__AMX_BF16__)
inline constexpr bool has_amx = true;
#else
inline constexpr bool has_amx = false;
#endif

// What the left side of a product is stored as, for data of type T.
template <class T>
using Operand = std::conditional_t<multiplies_bfloat16 && std::is_same_v<T, BFloat16>, BFloat16, float>;

template <class Left>
inline constexpr bool uses_amx = has_amx && !std::is_same_v<Left, float>;

// The most rows of one product. Its left side and its result must have room for this many.
inline constexpr int tile_rows = 32;

// The rows of a patch two vectors wide that leave a few registers free: AVX-512 has 32, and the others 16.
inline constexpr int patch_rows = lanes == 16 ? 8 : lanes == 8 ? 6 : 4;

// One running sum over a deep product would lose digits, so each run of this depth is summed from zero.
// Cutting a product at multiples of it changes no bit.
inline constexpr int64_t run_depth = 256;

// Multiply-adds in a cycle, roughly.
inline double product_rate(DType dtype) {
  return has_amx && dtype == DType::bfloat16 ? 256 : 2 * lanes;
}

// A row stride that is an odd number of cache lines, so that a tile's rows fall into different cache sets.
template <class T>
int64_t spread_stride(int64_t width) {
  constexpr int unit = sizeof(T) == 4 ? 16 : 32;  // the fewest elements that fill whole cache lines
  return (divide_up(width, unit) | 1) * unit;
}

// Where a panel keeps the element (depth, column).
template <class T>
FASTLM_INLINE int64_t panel_index(int64_t depth, int64_t column) {
  if constexpr (std::is_same_v<T, BFloat16>) return (depth / 2 * panel_width + column) * 2 + depth % 2;
  return depth * panel_width + column;
}

// Two rows of bfloat16 as a panel holds them: the first (0) or second (1) half of their columns.
template <int half>
FASTLM_INLINE Words pair_up(Words even, Words odd) {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Words))));
  return Words(zip<half>(Halves(even), Halves(odd)));
}

// A float32 as the exact sum of three bfloat16, which AMX multiplies piece by piece, to float32's accuracy,
// in half the time that the vector units need. Each depth_step is stored as its three pieces, one after the
// other, and each piece pairs depth i with depth i + 16.
struct Triple {
  uint16_t pieces[3];
};

#if defined(__AMX_BF16__)
FASTLM_INLINE void store_pieces(void* to, int64_t piece_bytes, Floats first, Floats second) {
  const __m512i high_to_low = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
#pragma GCC unroll 3
  for (int piece = 0; piece < 3; ++piece) {
    store_bytes(static_cast<char*>(to) + piece * piece_bytes,
                _mm512_mask_shuffle_epi8(__m512i(second), 0x3333333333333333, __m512i(first), high_to_low));
    first -= Floats(Words(first) & 0xFFFF0000);
    second -= Floats(Words(second) & 0xFFFF0000);
  }
}

// One depth_step of a row on the left.
FASTLM_INLINE void store_two(Triple* to, Floats first, Floats second) {
  store_pieces(to, cache_line, first, second);
}

// One depth_step of a panel.
inline void split_step(const float* from, Triple* to) {
  constexpr int half = depth_step / 2 * panel_width;
  for (int index = 0; index < half; index += lanes) {
    store_pieces(reinterpret_cast<float*>(to) + index, half * sizeof(float), load(from + index),
                 load(from + half + index));
  }
}
#endif

// Lays out a row of the left side, with its padding, for panels of Right.
template <class Right, class Left, class T>
FASTLM_INLINE void lay_row(Left* to, const T* from, int64_t depth) {
  if constexpr (std::is_same_v<Left, T>) {
    constexpr int step = sizeof(Words) / sizeof(T);
    int64_t start = 0;
    for (; start + step <= depth; start += step) store_bytes(to + start, load_bytes<Words>(from + start));
    for (; start < round_up(depth, depth_step); start += step) {
      store_bytes(to + start, start < depth
                                  ? load_first_bytes<Words>(from + start, (depth - start) * sizeof(T))
                                  : Words{});
    }
    return;
  }
  const auto put = [=](int64_t start, Floats first, Floats second) FASTLM_LAMBDA {
    if constexpr (std::is_same_v<Left, Triple> && std::is_same_v<Right, BFloat16>) {
      // These panels pair neighbouring depths.
      store_two(to + start, unzip<0>(first, second), unzip<1>(first, second));
    } else {
      store_two(to + start, first, second);
    }
  };
  const auto rest = [=](int64_t start) FASTLM_LAMBDA {
    return start < depth ? load(from + start, Part{int(min<int64_t>(lanes, depth - start))}) : Floats{};
  };
  int64_t start = 0;
  for (; start + 2 * lanes <= depth; start += 2 * lanes)
    put(start, load(from + start), load(from + start + lanes));
  for (; start < round_up(depth, depth_step); start += 2 * lanes)
    put(start, rest(start), rest(start + lanes));
}

// result[rows][panel_width] = left[rows][depth] times the panel. Both sides are padded with zeros
// to a multiple of depth_step.
template <class Left, class Right>
struct Product {
  const Left* left;
  int64_t left_stride;
  const Right* panel;
  float* result;
  int64_t result_stride;
  int rows;
  int64_t depth;
  bool adds = false;           // to what the result holds
  bool rereads_panel = false;  // whether the next product reads the same one
  // If set, it fills `panel` just ahead of the arithmetic: all of it, if it is read again.
  Decoder* decoder = nullptr;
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

// So few rows use each element of the right side so little that laying it out would cost more than the
// product, and would leave the memory idle in between. AMX reads nothing but panels.
inline bool multiplies_in_place(int64_t rows) {
  return !has_amx && rows <= patch_rows;
}

inline constexpr int sources_a_step = 16;

// A product whose right side is `count` rows of `size` elements, wherever they lie.
template <class Left>
struct ProductInPlace {
  const Left* left;
  int64_t left_stride;
  const void* const* sources;
  const void* const* ahead;  // as many rows, which are prefetched meanwhile
  int64_t count;             // a multiple of sources_a_step
  int64_t size;
  float* result;
  int64_t result_stride;
  int rows;
  bool adds = false;  // multiply_transposed alone
};

// result[rows][count] = left[rows][size] times the transposed sources.
template <class T, class Left>
void multiply_transposed(const ProductInPlace<Left>& product);

// result[rows][size, in whole panels] = left[rows][count] times the sources, at most run_depth of them.
template <class T, class Left>
void multiply_straight(const ProductInPlace<Left>& product);

}  // namespace fastlm::cpu::FASTLM_ISA
