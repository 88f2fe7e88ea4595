// Exponentials and activations on vectors. Each polynomial is a minimax fit of the relative error, and each
// function keeps NaN.
#pragma once

#include "cpu/simd.h"

namespace fastlm::cpu::FASTLM_ISA {

inline constexpr double log2_e = 1.4426950408889634;

// The coefficients start with the constant term.
template <class... Rest>
FASTLM_INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(first);
  } else {
    return fma(polynomial(x, rest...), x, splat(first));
  }
}

// 2**x, exactly 1 at 0 and exactly 0 at -inf. It is good to float32's last place; if `coarse`, to 9e-5, for
// results that are about to be rounded to bfloat16.
template <bool coarse = false>
FASTLM_INLINE Floats exp2(Floats x) {
#if defined(__AVX512F__)
  const Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = min(splat(128), max(splat(-127), x));
  // In a sum this large the last place is 1, and the low bits are the biased exponent of 2**floor(x).
  constexpr float shift = 0x1.8p23f + 127;
  const Floats nearest = x + shift;
  const Floats shifted = nearest - shift > x ? nearest - 1 : nearest;
  const Floats fraction = x - (shifted - shift);
#endif
  const Floats mantissa = coarse ? polynomial(fraction, 1.0f, 0.695116997f, 0.227644011f, 0.0770679414f)
                                 : polynomial(fraction, 1.0f, 0.693147063f, 0.240229309f, 0.0554852784f,
                                              0.00967545528f, 0.0012467812f, 0.000216130473f);
#if defined(__AVX512F__)
  return _mm512_scalef_ps(mantissa, x);
#else
  return mantissa * Floats(Words(shifted) << 23);
#endif
}

// Of a finite x that is at least 1. With x = m * 2**e and m near 1, log(m) is 2 * atanh((m - 1) / (m + 1)).
FASTLM_INLINE Floats logarithm(Floats x) {
  constexpr uint32_t root_of_half = 0x3F3504F3;
  const Words exponent = (Words(x) - root_of_half) >> 23;
  const Floats mantissa = Floats(Words(x) - (exponent << 23));
  const Floats ratio = (mantissa - 1.0f) / (mantissa + 1.0f);
  const Floats series = ratio * polynomial(ratio * ratio, 2.0f, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f);
  return fma(__builtin_convertvector(Ints(exponent), Floats), splat(1 / log2_e), series) + (x - x);
}

// The factor that turns exp(x / temperature) into exp2(x * factor). It is neither 0 nor infinite, which would
// make NaN of an x of -inf or 0.
inline float exp2_factor(double temperature) {
  return max<double>(__FLT_MIN__, min<double>(largest_float, log2_e / temperature));
}

// 1 / temperature may be beyond float32, so it is applied as two factors.
struct Reciprocal {
  float first, second;

  explicit Reciprocal(double temperature)
      : first(max<double>(__FLT_MIN__, min(0x1p100, 1 / temperature))),
        second(max<double>(1, min<double>(largest_float, 0x1p-100 / temperature))) {}
};

// From the output and its gradient. `total` is the sum of the gradient, weighted by the output unless `log`.
template <bool log>
FASTLM_INLINE Floats softmax_gradient(Floats out, Floats grad, Floats total) {
  return log ? fma(exp2(out * float(log2_e)), -total, grad) : out * (grad - total);
}

FASTLM_INLINE Floats tanh(Floats x) {
  const Floats square = x * x;
  const Floats series =
      polynomial(square, -0.333332807f, 0.133314416f, -0.0537397005f, 0.0206390414f, -0.00570493378f);
  const Floats far = 1.0f - 2.0f / (exp2(x * float(2 * log2_e)) + 1.0f);
  return abs(x) < 0.625f ? fma(x * square, series, x) : far;
}

// The standard normal distribution function. Its tail is exp(-x * x / 2) times a smooth function of t.
// `coarse` is as in exp2, here and below.
template <bool coarse>
FASTLM_INLINE Floats normal_cdf(Floats x) {
  const Floats t = 4.0f / (4.0f + abs(x));
  const Floats smooth =
      coarse ? polynomial(t, 0.101265796f, 0.0811840064f, 0.178525999f, -0.101695209f, 0.240694242f)
             : polynomial(t, 0.0997974798f, 0.0985168442f, 0.103746705f, 0.0329277925f, 0.201758638f,
                          -0.205783933f, 0.29612267f, -0.152809873f, 0.0257236324f);
  const Floats tail = t * smooth * exp2<coarse>(x * x * float(-log2_e / 2));
  return x < 0 ? tail : 1.0f - tail;
}

// (1 + tanh(u)) / 2 = sigmoid(2u), and GELU's u is sqrt(2 / pi) * (x + 0.044715 * x**3).
inline constexpr double gelu_linear = 2 * 0.7978845608028654;
inline constexpr double gelu_cubic = gelu_linear * 0.044715;

// 1 + exp(-t), for the t whose sigmoid multiplies x in SiLU or in GELU's approximation.
FASTLM_INLINE Floats inverse_sigmoid(Activation activation, Floats x) {
  if (activation == Activation::silu) return 1.0f + exp2(x * float(-log2_e));
  return 1.0f + exp2(x * polynomial(x * x, float(-log2_e * gelu_linear), float(-log2_e * gelu_cubic)));
}

template <bool coarse>
FASTLM_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
    case Activation::gelu_tanh:
      return x / inverse_sigmoid(activation, x);
    case Activation::gelu:
      return x * normal_cdf<coarse>(x);
    case Activation::relu:
      return max(Floats{}, x);
    default:
      return x;
  }
}

struct Activated {
  Floats value, slope;
};

template <bool coarse>
FASTLM_INLINE Activated activate_with_slope(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
    case Activation::gelu_tanh: {
      const Floats share = 1.0f / inverse_sigmoid(activation, x);
      const Floats rate = activation == Activation::silu
                              ? splat(1)
                              : polynomial(x * x, float(gelu_linear), float(3 * gelu_cubic));
      return {x * share, fma(x * share * (1.0f - share), rate, share)};
    }
    case Activation::gelu: {
      constexpr float normal_peak = 0.3989422804014327;
      const Floats share = normal_cdf<coarse>(x);
      return {x * share, fma(x * normal_peak, exp2<coarse>(x * x * float(-log2_e / 2)), share)};
    }
    case Activation::relu:
      return {activate<coarse>(activation, x), x <= 0 ? Floats{} : splat(1)};
    default:
      return {x, splat(1)};
  }
}

}  // namespace fastlm::cpu::FASTLM_ISA
