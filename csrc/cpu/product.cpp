// The product's inner loops. A patch of the result stays in registers for the whole depth; each step loads
// one row of the panel and multiplies it by one number from each row on the left. Bound by arithmetic, or by
// memory when there are few rows.
#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// The rows of a patch two vectors wide that leave a few registers free: AVX-512 has 32, and the others 16.
constexpr int patch_rows = lanes == 16 ? 8 : lanes == 8 ? 6 : 4;

FASTLM_INLINE void prefetch_step(Prefetch& prefetch) {
  __builtin_prefetch(reinterpret_cast<const void*>(prefetch.next), 0, 2);
  __builtin_prefetch(reinterpret_cast<const void*>(prefetch.next + cache_line), 0, 2);
  prefetch.next += prefetch.rate;
}

// The columns from `column` on, of one depth of a step: a step holds one depth of float32, or two of a half
// type.
template <class Right>
FASTLM_INLINE Floats load_depth(const Right* step, int depth, int column) {
  if constexpr (std::is_same_v<Right, BFloat16>) {
    const Words pairs = load_bytes<Words>(step + 2 * column);
    return Floats(depth == 0 ? pairs << 16 : pairs & 0xFFFF0000);
  } else {
    return load(step + depth * panel_width + column);
  }
}

template <int rows, int vectors, class Right>
FASTLM_INLINE void accumulate(Floats (&sums)[rows][vectors], const float* left, int64_t stride,
                              const Right* step, int column) {
#pragma GCC unroll 2
  for (int depth = 0; depth < int(4 / sizeof(Right)); ++depth) {
    Floats right[vectors];
#pragma GCC unroll 8
    for (int vector = 0; vector < vectors; ++vector)
      right[vector] = load_depth(step, depth, column + vector * lanes);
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
                              const BFloat16* step, int column) {
#pragma GCC unroll 8
  for (int row = 0; row < rows; ++row) {
    const Words pair = Words{} + load_bytes<uint32_t>(left + row * stride);
#pragma GCC unroll 2
    for (int vector = 0; vector < vectors; ++vector) {
      const Words right = load_bytes<Words>(step + 2 * (column + vector * lanes));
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

// `rows` rows from `first`, against one panel.
template <int rows, bool prefetches, class Left, class Right>
void multiply_patches(const Product<Left, Right>& product, int first, int panel, Prefetch* ahead) {
  constexpr int vectors = patch_vectors(rows);
  constexpr int depths_a_step = 4 / sizeof(Right);
  const int64_t stride = product.left_stride;
  const Left* left = product.left + first * stride;
  const Right* right = product.right + panel * product.panel_stride;
  float* result = product.result + first * product.result_stride + panel * panel_width;
  const int64_t result_stride = product.result_stride;
  Prefetch prefetch = prefetches ? *ahead : Prefetch();
  for (int column = 0; column < panel_width; column += vectors * lanes) {
    Floats sums[rows][vectors] = {};
    for (int64_t depth = 0; depth < product.depth; depth += depths_a_step) {
      if (prefetches && column == 0) prefetch_step(prefetch);
      accumulate(sums, left + depth, stride, right + depth * panel_width, column);
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 8
      for (int vector = 0; vector < vectors; ++vector) {
        store(result + row * result_stride + column + vector * lanes, sums[row][vector]);
      }
    }
  }
  if (prefetches) *ahead = prefetch;
}

template <bool prefetches, class Left, class Right, int most = patch_rows>
FASTLM_INLINE void multiply_rows(const Product<Left, Right>& product, int first, int rows, int panel,
                                 Prefetch* prefetch) {
  if (rows == most) return multiply_patches<most, prefetches>(product, first, panel, prefetch);
  if constexpr (most > 1)
    multiply_rows<prefetches, Left, Right, most - 1>(product, first, rows, panel, prefetch);
}

template <class Left, class Right>
void multiply_in_registers(const Product<Left, Right>& product, Prefetch* prefetch) {
  for (int panel = 0; panel < product.panels; ++panel) {
    for (int first = 0; first < product.rows;) {
      // The last two patches share their rows evenly, since a very short patch wastes its loads.
      const int remaining = product.rows - first;
      const int rows = remaining <= patch_rows ? remaining : min(patch_rows, (remaining + 1) / 2);
      if (prefetch) {
        multiply_rows<true>(product, first, rows, panel, prefetch);
      } else {
        multiply_rows<false>(product, first, rows, panel, prefetch);
      }
      first += rows;
    }
  }
}

#if defined(__AMX_BF16__)
template <class Left>
constexpr bool uses_amx = std::is_same_v<Left, BFloat16>;

// An AMX register holds 16 rows of 64 bytes. Registers 0 to 3 hold a 2 x 2 patch of sums, 4 and 5 the left
// side, 6 and 7 the right. These are written as assembly because GCC's intrinsics do not tell the compiler
// that they touch memory.
constexpr int amx_rows = 16;

template <int tile>
FASTLM_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(tile));
}

template <int tile>
FASTLM_INLINE void tile_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(tile) : "memory");
}

template <int tile>
FASTLM_INLINE void tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(tile) : "memory");
}

template <int sums, int left, int right>
FASTLM_INLINE void tile_multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(sums), "i"(left), "i"(right));
}

void configure_tiles(int rows) {
  struct alignas(cache_line) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } configuration;
  for (int tile = 0; tile < 8; ++tile) {
    configuration.row_bytes[tile] = cache_line;
    configuration.rows[tile] = tile < 6 ? rows : amx_rows;
  }
  asm volatile("ldtilecfg %0" ::"m"(configuration));
}

template <bool tall>
void multiply_in_tiles(const Product<BFloat16, BFloat16>& product, Prefetch* ahead) {
  const int64_t left_bytes = product.left_stride * sizeof(BFloat16);
  const int64_t result_bytes = product.result_stride * sizeof(float);
  const BFloat16* upper = product.left;
  const BFloat16* lower = upper + amx_rows * product.left_stride;
  for (int panel = 0; panel < product.panels; ++panel) {
    const BFloat16* right = product.right + panel * product.panel_stride;
    tile_zero<0>();
    tile_zero<1>();
    if (tall) tile_zero<2>();
    if (tall) tile_zero<3>();
    for (int64_t depth = 0; depth < product.depth; depth += depth_step) {
      if (ahead) {
        const int bytes = ahead->rate * amx_rows;
        for (int line = 0; line < bytes; line += cache_line) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead->next + line), 0, 2);
        }
        ahead->next += bytes;
      }
      tile_load<4>(upper + depth, left_bytes);
      tile_load<6>(right + depth * panel_width, step_bytes);
      tile_multiply<0, 4, 6>();
      tile_load<7>(right + depth * panel_width + panel_width, step_bytes);
      tile_multiply<1, 4, 7>();
      if (tall) {
        tile_load<5>(lower + depth, left_bytes);
        tile_multiply<2, 5, 6>();
        tile_multiply<3, 5, 7>();
      }
    }
    float* result = product.result + panel * panel_width;
    tile_store<0>(result, result_bytes);
    tile_store<1>(result + lanes, result_bytes);
    if (tall) tile_store<2>(result + amx_rows * product.result_stride, result_bytes);
    if (tall) tile_store<3>(result + amx_rows * product.result_stride + lanes, result_bytes);
  }
}
#else
template <class Left>
constexpr bool uses_amx = false;
#endif

}  // namespace

template <class Left>
Multiplier<Left>::Multiplier([[maybe_unused]] int64_t rows) {
#if defined(__AMX_BF16__)
  if (uses_amx<Left>) configure_tiles(min<int64_t>(rows, amx_rows));
#endif
}

template <class Left>
Multiplier<Left>::~Multiplier() {
#if defined(__AMX_BF16__)
  if (uses_amx<Left>) asm volatile("tilerelease");
#endif
}

template <class Left>
int64_t Multiplier<Left>::passes(int64_t rows) {
  return divide_up(rows, uses_amx<Left> ? tile_rows : patch_rows);
}

template <class Left>
template <class Right>
void Multiplier<Left>::operator()(const Product<Left, Right>& product, Prefetch* prefetch) const {
#if defined(__AMX_BF16__)
  if constexpr (uses_amx<Left>) {
    if (product.rows > amx_rows) return multiply_in_tiles<true>(product, prefetch);
    return multiply_in_tiles<false>(product, prefetch);
  }
#endif
  if constexpr (!uses_amx<Left>) multiply_in_registers(product, prefetch);
}

template class Multiplier<float>;
template void Multiplier<float>::operator()(const Product<float, float>&, Prefetch*) const;
template void Multiplier<float>::operator()(const Product<float, BFloat16>&, Prefetch*) const;
template void Multiplier<float>::operator()(const Product<float, Float16>&, Prefetch*) const;
#if defined(__AVX512BF16__)
template class Multiplier<BFloat16>;
template void Multiplier<BFloat16>::operator()(const Product<BFloat16, BFloat16>&, Prefetch*) const;
#endif

}  // namespace fastlm::cpu::FASTLM_ISA
