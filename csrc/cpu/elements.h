// Rows of float32, bfloat16 and float16, read and written as vectors of float32.
#pragma once

#include "cpu/simd.h"

namespace fastlm::cpu::FASTLM_ISA {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

// Whether results of this type can do with the coarse functions of functions.h.
template <class T>
inline constexpr bool is_coarse = std::is_same_v<T, BFloat16>;

// Calls body(T()) with the element type of a floating dtype.
template <class Body>
FASTLM_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::float32) return body(float());
  if (dtype == DType::bfloat16) return body(BFloat16());
  body(Float16());
}

FASTLM_INLINE Words extend(Shorts bits) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu16_epi32(__m256i(bits)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, Words);
#endif
}

FASTLM_INLINE Floats widen(Shorts bits, BFloat16) {
  return Floats(extend(bits) << 16);
}

FASTLM_INLINE Floats widen(Shorts bits, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(bits));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(bits));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(bits));
#else
  const Ints half = Ints(extend(bits));
  const Ints magnitude = half & 0x7FFF;
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Floats) * 0x1p-24f);
  const Ints rebiased = (magnitude << 13) + (112 << 23);
  const Ints normal = magnitude >= 0x7C00 ? rebiased | 0x7F800000 : rebiased;
  return Floats(Words(magnitude < 0x400 ? subnormal : normal) | Words(half & 0x8000) << 16);
#endif
}

// Both round to the nearest, ties to even, and keep NaN.
FASTLM_INLINE Shorts narrow(Floats x, BFloat16) {
#if defined(__AVX512BF16__)
  return Shorts(_mm512_cvtneps_pbh(x));
#else
  const Words bits = Words(x);
  const Words rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, Shorts);
#endif
}

FASTLM_INLINE Shorts narrow(Floats x, Float16) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return vreinterpret_u16_f16(vcvt_f16_f32(x));
#else
  const Floats magnitude = abs(x);
  const Words bits = Words(magnitude);
  // Beside 0.5, a float32's last place is 2**-24: the sum rounds to a subnormal float16.
  const Words subnormal = Words(magnitude + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words special = 0x7C00 | (Words(x != x) & 0x200);
  return __builtin_convertvector((magnitude < 65520.0f ? finite : special) | (Words(x) >> 16 & 0x8000),
                                 Shorts);
#endif
}

// How many lanes of a vector lie within a row.
struct Whole {};
struct Part {
  int count;  // in [0, lanes]
};

FASTLM_INLINE Floats fill_rest(Floats x, Whole, float) {
  return x;
}
FASTLM_INLINE Floats fill_rest(Floats x, Part part, float fill) {
  return lane_numbers() < part.count ? x : splat(fill);
}

template <class Vector>
FASTLM_INLINE Vector copy_first_bytes(const void* from, int bytes) {
  Vector vector = {};
  __builtin_memcpy(&vector, from, bytes);
  return vector;
}

// The first `bytes` bytes of a vector, the rest zero. No memory beyond them is touched.
template <class Vector>
FASTLM_INLINE Vector load_first_bytes(const void* from, int bytes) {
#if defined(__AVX512F__)
  const uint32_t shorts = (uint64_t{1} << bytes / 2) - 1;
  if constexpr (sizeof(Vector) == 64) {
    return Vector(_mm512_maskz_loadu_epi16(shorts, from));
  } else {
    return Vector(_mm256_maskz_loadu_epi16(shorts, from));
  }
#elif defined(__AVX2__)
  const __m256i words = __m256i(lane_numbers() < bytes / 4);
  if constexpr (sizeof(Vector) == 32) {
    if (bytes % 4 == 0) return Vector(_mm256_maskload_epi32(static_cast<const int*>(from), words));
    return copy_first_bytes<Vector>(from, bytes);
  } else {
    const Shorts pairs =
        Shorts(_mm_maskload_epi32(static_cast<const int*>(from), _mm256_castsi256_si128(words)));
    if (bytes % 4 == 0) return Vector(pairs);
    const uint16_t last = load_bytes<uint16_t>(static_cast<const char*>(from) + bytes - 2);
    const __m128i places = _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7);
    const __m128i is_last = _mm_cmpeq_epi16(places, _mm_set1_epi16(bytes / 2 - 1));
    return Vector(_mm_blendv_epi8(__m128i(pairs), _mm_set1_epi16(last), is_last));
  }
#else
  return copy_first_bytes<Vector>(from, bytes);
#endif
}

template <class Vector>
FASTLM_INLINE void store_first_bytes(void* to, Vector vector, int bytes) {
#if defined(__AVX512F__)
  const uint32_t shorts = (uint64_t{1} << bytes / 2) - 1;
  if constexpr (sizeof(Vector) == 64) {
    _mm512_mask_storeu_epi16(to, shorts, __m512i(vector));
  } else {
    _mm256_mask_storeu_epi16(to, shorts, __m256i(vector));
  }
#else
#if defined(__AVX2__)
  if constexpr (sizeof(Vector) == 32) {
    if (bytes % 4 == 0)
      return _mm256_maskstore_epi32(static_cast<int*>(to), __m256i(lane_numbers() < bytes / 4),
                                    __m256i(vector));
  }
#endif
  __builtin_memcpy(to, &vector, bytes);
#endif
}

// Lanes beyond a Part are zero.
template <class T, class Extent = Whole>
FASTLM_INLINE Floats load(const T* from, Extent extent = {}) {
  using Stored = std::conditional_t<sizeof(T) == 4, Floats, Shorts>;
  Stored stored;
  if constexpr (std::is_same_v<Extent, Whole>) {
    stored = load_bytes<Stored>(from);
  } else {
    stored = load_first_bytes<Stored>(from, extent.count * sizeof(T));
  }
  if constexpr (sizeof(T) == 4) {
    return stored;
  } else {
    return widen(stored, T());
  }
}

template <class T>
FASTLM_INLINE auto stored_as(Floats x) {
  if constexpr (sizeof(T) == 4) {
    return x;
  } else {
    return narrow(x, T());
  }
}

template <class T>
FASTLM_INLINE void store(T* to, Floats x, Whole = {}) {
  store_bytes(to, stored_as<T>(x));
}

template <class T>
FASTLM_INLINE void store(T* to, Floats x, Part part) {
  store_first_bytes(to, stored_as<T>(x), part.count * sizeof(T));
}

// Two whole vectors, which some instruction sets round in one step.
template <class T>
FASTLM_INLINE void store_two(T* to, Floats first, Floats second) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<T, BFloat16>) return store_bytes(to, _mm512_cvtne2ps_pbh(second, first));
#endif
  store(to, first);
  store(to + lanes, second);
}

// Calls body(start, extent) for each vector of a row, the last perhaps with a Part.
template <class Body>
FASTLM_INLINE void for_vectors(int64_t count, Body body) {
  int64_t start = 0;
  for (; start + lanes <= count; start += lanes) body(start, Whole());
  if (start < count) body(start, Part{int(count - start)});
}

// Folds the vectors term(start, extent) into one, in four chains so that no step waits for the last.
template <class Term, class Combine>
FASTLM_INLINE Floats fold_vectors(Range range, Floats identity, Term term, Combine combine) {
  if (range.size() <= lanes) {
    const Part part = {int(range.size())};
    return combine(fill_rest(term(range.begin, part), part, identity[0]), identity);
  }
  Floats chains[4] = {identity, identity, identity, identity};
  int64_t start = range.begin;
  for (; start + 4 * lanes <= range.end; start += 4 * lanes) {
#pragma GCC unroll 4
    for (int chain = 0; chain < 4; ++chain) {
      chains[chain] = combine(term(start + chain * lanes, Whole()), chains[chain]);
    }
  }
  for_vectors(range.end - start, [&](int64_t offset, auto extent) FASTLM_LAMBDA {
    chains[0] = combine(fill_rest(term(start + offset, extent), extent, identity[0]), chains[0]);
  });
  return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
}

// The largest term of a row that is not NaN, in every lane.
template <class Term>
FASTLM_INLINE Floats row_max(int64_t count, Term term) {
  const auto larger = [](Floats a, Floats b) FASTLM_LAMBDA { return max(a, b); };
  return max_across(fold_vectors({0, count}, splat(-infinity), term, larger));
}

template <class T>
FASTLM_INLINE Floats largest_of(const T* x, int64_t width) {
  return row_max(width, [=](int64_t start, auto extent) FASTLM_LAMBDA { return load(x + start, extent); });
}

// Runs of this length are summed in float32 and their sums in float64, so error does not grow with the width.
inline constexpr int64_t float_sum_length = 64 * lanes;

template <class Term>
FASTLM_INLINE double row_sum(int64_t count, Term term) {
  const auto add = [](Floats a, Floats b) FASTLM_LAMBDA { return a + b; };
  double total = 0;
  for (int64_t start = 0; start < count; start += float_sum_length) {
    total += sum_across(fold_vectors({start, min(start + float_sum_length, count)}, Floats{}, term, add));
  }
  return total;
}

// The row after this one, for prefetching, or the last row again.
template <class T>
FASTLM_INLINE const T* next_row(const Tensor& rows, int64_t row) {
  return rows.at<const T>(min(row + 1, rows.shape[0] - 1));
}

template <class To, class From>
FASTLM_INLINE void convert_row(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    __builtin_memcpy(to, from, count * sizeof(To));
  } else {
    for_vectors(count, [&](int64_t start, auto extent)
                           FASTLM_LAMBDA { store(to + start, load(from + start, extent), extent); });
  }
}

template <class T>
FASTLM_INLINE void fill_zeros(T* to, int64_t count) {
  if (count > 0) __builtin_memset(to, 0, count * sizeof(T));
}

// A vector parameter in float32: itself if it is, else a copy in `scratch`. None gives null.
inline const float* as_floats(const Tensor& parameter, float* scratch) {
  if (!parameter || parameter.dtype == DType::float32) return parameter.at<const float>();
  with_type(parameter.dtype,
            [&]<class T>(T) { convert_row(scratch, parameter.at<const T>(), parameter.shape[0]); });
  return scratch;
}

}  // namespace fastlm::cpu::FASTLM_ISA
