// The vector layer: the compiler's own vector types, as wide as this instruction set's registers. Intrinsics
// appear only where those types have no spelling for an instruction.
//
// The build forbids the compiler to fuse a product with a sum, so every rounding is the one written here and
// does not change with inlining or unrolling.
#pragma once

#if defined(__AVX2__)
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own undefined vectors
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <type_traits>
#include <utility>

#include "cpu/worker.h"

namespace fastlm::cpu::FASTLM_ISA {

#if defined(__AVX512F__)
inline constexpr int lanes = 16;
#elif defined(__AVX2__)
inline constexpr int lanes = 8;
#else
inline constexpr int lanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * lanes)));
using Ints = int32_t __attribute__((vector_size(4 * lanes)));  // also what a comparison gives: 0 or -1
using Words = uint32_t __attribute__((vector_size(4 * lanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * lanes)));
using Doubles = double __attribute__((vector_size(4 * lanes)));  // half as many as Floats

inline constexpr float infinity = __builtin_inff();
inline constexpr float not_a_number = __builtin_nanf("");
inline constexpr float largest_float = __FLT_MAX__;

template <class Vector>
FASTLM_INLINE Vector load_bytes(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FASTLM_INLINE void store_bytes(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

FASTLM_INLINE Floats splat(float value) {
  return value - Floats{};
}

FASTLM_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// max and min as one instruction, which the compiler does not always find. If either is NaN, the result is b.
#if defined(__AVX512F__)
FASTLM_INLINE Floats max(Floats a, Floats b) {
  return _mm512_max_ps(a, b);
}
FASTLM_INLINE Floats min(Floats a, Floats b) {
  return _mm512_min_ps(a, b);
}
#elif defined(__AVX2__)
FASTLM_INLINE Floats max(Floats a, Floats b) {
  return _mm256_max_ps(a, b);
}
FASTLM_INLINE Floats min(Floats a, Floats b) {
  return _mm256_min_ps(a, b);
}
#endif

FASTLM_INLINE Floats abs(Floats x) {
  return Floats(Words(x) & 0x7FFFFFFF);
}

// Lane i of the result is lane pick(i) of a and b laid end to end.
template <auto pick, class Vector>
FASTLM_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... lane>(std::integer_sequence<int, lane...>) FASTLM_LAMBDA {
    return __builtin_shufflevector(a, b, pick(lane)...);
  }(std::make_integer_sequence<int, sizeof(Vector) / sizeof(a[0])>());
}

// a[0], b[0], a[1], b[1], ... from the first (0) or second (1) half of each.
template <int half, class Vector>
FASTLM_INLINE Vector zip(Vector a, Vector b) {
  constexpr int count = sizeof(Vector) / sizeof(a[0]);
  return shuffle<[](int lane) { return half * count / 2 + lane / 2 + lane % 2 * count; }>(a, b);
}

// The even (0) or odd (1) lanes of a, and then of b.
template <int parity>
FASTLM_INLINE Floats unzip(Floats a, Floats b) {
  return shuffle<[](int lane) { return 2 * lane + parity; }>(a, b);
}

// Lane i changes places with lane i ^ distance.
template <int distance, class Vector>
FASTLM_INLINE Vector swap_lanes(Vector x) {
  return shuffle<[](int lane) { return lane ^ distance; }>(x, x);
}

FASTLM_INLINE void transpose(Words (&rows)[lanes]) {
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(lanes); ++round) {
    Words zipped[lanes];
#pragma GCC unroll 8
    for (int row = 0; row < lanes / 2; ++row) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + lanes / 2]);
      zipped[2 * row + 1] = zip<1>(rows[row], rows[row + lanes / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < lanes; ++row) rows[row] = zipped[row];
  }
}

// The largest lane, in every lane.
template <int distance = lanes / 2>
FASTLM_INLINE Floats max_across(Floats x) {
  if constexpr (distance == 0) {
    return x;
  } else {
    return max_across<distance / 2>(max(x, swap_lanes<distance>(x)));
  }
}

template <class Vector, int distance = sizeof(Vector) / sizeof(Vector{}[0]) / 2>
FASTLM_INLINE auto sum_across(Vector x) {
  if constexpr (distance == 0) {
    return x[0];
  } else {
    return sum_across<Vector, distance / 2>(x + swap_lanes<distance>(x));
  }
}

// The two halves of x, added in double precision.
FASTLM_INLINE Doubles widen_and_fold(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(_mm512_castps512_ps256(x)) + _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_castps256_ps128(x)) + _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#else
  return Doubles{x[0], x[1]} + Doubles{x[2], x[3]};
#endif
}

FASTLM_INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bytes<Ints>(numbers);
}

inline constexpr uint32_t all_lanes = (1 << lanes) - 1;

// Bit i of each is the comparison in lane i, which is false for NaN.
#if defined(__AVX512F__)
FASTLM_INLINE uint32_t greater_bits(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
}
FASTLM_INLINE uint32_t at_least_bits(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}
FASTLM_INLINE uint32_t equal_bits(Floats a, Floats b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ);
}
#else
FASTLM_INLINE uint32_t bits_of(Ints comparison) {
#if defined(__AVX2__)
  return _mm256_movemask_ps(Floats(comparison));
#elif defined(__SSE2__)
  return _mm_movemask_ps(Floats(comparison));
#else
  return sum_across(comparison & (1 << lane_numbers()));
#endif
}

FASTLM_INLINE uint32_t greater_bits(Floats a, Floats b) {
  return bits_of(a > b);
}
FASTLM_INLINE uint32_t at_least_bits(Floats a, Floats b) {
  return bits_of(a >= b);
}
FASTLM_INLINE uint32_t equal_bits(Floats a, Floats b) {
  return bits_of(a == b);
}
#endif

// How many of those bits are set. The baseline of x86-64 has no instruction for it.
FASTLM_INLINE int count_lanes(uint32_t bits) {
  return lanes == 4 ? 0x4332322132212110 >> 4 * bits & 7 : __builtin_popcount(bits);
}

// Bit i is whether byte i of 64 is not zero.
FASTLM_INLINE uint64_t nonzero_bits(const uint8_t* bytes) {
#if defined(__AVX512F__)
  const __m512i loaded = load_bytes<__m512i>(bytes);
  return _mm512_test_epi8_mask(loaded, loaded);
#else
  constexpr uint64_t low_seven = 0x7F7F7F7F7F7F7F7F;
  uint64_t bits = 0;
  for (int start = 0; start < 64; start += 8) {
    const uint64_t eight = load_bytes<uint64_t>(bytes + start);
    const uint64_t top_bits = (((eight & low_seven) + low_seven) | eight) & ~low_seven;
    bits |= (top_bits * 0x0002040810204081) >> 56 << start;  // the product gathers them in its top byte
  }
  return bits;
#endif
}

// Lane i of `chosen` if bit i is set, else of `otherwise`.
FASTLM_INLINE Floats select(uint32_t bits, Floats chosen, Floats otherwise) {
#if defined(__AVX512F__)
  return _mm512_mask_blend_ps(bits, otherwise, chosen);
#else
  const Ints set = int32_t(bits) & (1 << lane_numbers());
  return set != 0 ? chosen : otherwise;
#endif
}

// The lanes whose bits are set, moved to the front. The other lanes hold anything.
FASTLM_INLINE Floats compress(uint32_t bits, Floats x) {
#if defined(__AVX512F__)
  return _mm512_mask_compress_ps(x, bits, x);
#else
  struct Table {
    uint32_t sources[1 << lanes];  // four bits for each lane
  };
  static constexpr Table table = [] {
    Table built = {};
    for (int pattern = 0; pattern < 1 << lanes; ++pattern) {
      for (int lane = lanes - 1; lane >= 0; --lane) {
        if (pattern >> lane & 1) built.sources[pattern] = built.sources[pattern] << 4 | lane;
      }
    }
    return built;
  }();
  const uint32_t sources = table.sources[bits];
#if defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, __m256i(int32_t(sources) >> (4 * lane_numbers())));
#else
  return Floats{x[sources & 3], x[sources >> 4 & 3], x[sources >> 8 & 3], x[sources >> 12 & 3]};
#endif
#endif
}

// While it lives, results below 2**-126 become zero. Intel cores spend over 100 cycles on each that does not,
// and the exponentials of a peaked row are full of them.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
 public:
  FlushSubnormals() {}
#endif
};

}  // namespace fastlm::cpu::FASTLM_ISA
