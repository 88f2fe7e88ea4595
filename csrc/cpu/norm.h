// Layer norm and RMS norm of one row, for the norm kernel and for the linear layer that fuses it.
#pragma once

#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {

class RowNorm {
 public:
  RowNorm(Arena& arena, const NormOptions& options, int64_t width)
      : options_(options),
        width_(width),
        share_(1.0 / width),
        weight_scratch_(arena.take<float>(width)),
        bias_scratch_(arena.take<float>(width)) {}

  // Comes once, before the first row.
  void read_parameters() {
    weight_ = as_floats(options_.weight, weight_scratch_);
    bias_ = as_floats(options_.bias, bias_scratch_);
  }

  // An element x of a row is normalised to (x - origin) * scale + shift.
  struct Scaling {
    float origin, scale, shift;

    FASTLM_INLINE Floats operator()(Floats x) const { return fma(x - origin, splat(scale), splat(shift)); }
  };

  const float* weight() const { return weight_; }

  // Meanwhile the row `out` is prefetched.
  template <class In, class Out>
  FASTLM_INLINE Scaling scaling(const In* row, const Out* out) const {
    float origin = 0;
    Moments moments = measure(row, origin, out);
    // A mean that is large beside the spread would cancel the variance's digits, so it is taken out first.
    // The second try also finds what rounding took from the first.
    if (options_.center &&
        !(moments.mean * moments.mean <= moments.variance / 4 && moments.variance < infinity)) {
      origin = moments.mean;
      moments = measure(row, origin, out);
    }
    const float scale = 1 / __builtin_sqrtf(max(0.0, moments.variance) + options_.eps);
    return {origin, scale, float(-moments.mean * scale)};
  }

  // Meanwhile the row `next` is prefetched.
  template <class In, class Out>
  void apply(const In* row, Out* out, const Out* next) const {
    const Scaling normalised = scaling(row, out);
    const float* weight = weight_;
    const float* bias = bias_;
    for_vectors(width_, [=](int64_t start, auto extent) FASTLM_LAMBDA {
      __builtin_prefetch(next + start);
      Floats y = normalised(load(row + start, extent));
      if (weight) y *= load(weight + start, extent);
      if (bias) y += load(bias + start, extent);
      store(out + start, y, extent);
    });
  }

 private:
  struct Moments {
    double mean, variance;  // of the row less an origin; RMS norm takes the mean as zero
  };

  template <class In, class Out>
  Moments measure(const In* row, float origin, const Out* out) const {
    double sum = 0;
    double squares = 0;
    for (int64_t first = 0; first < width_; first += float_sum_length) {
      // Two chains of each take turns, so that no step waits for the last.
      Floats sums[2] = {};
      Floats square_sums[2] = {};
      for_vectors(min(float_sum_length, width_ - first), [&](int64_t start, auto extent) FASTLM_LAMBDA {
        __builtin_prefetch(out + first + start);
        const Floats x = fill_rest(load(row + first + start, extent) - origin, extent, 0);
        take_turn(sums, sums[0] + x);
        take_turn(square_sums, fma(x, x, square_sums[0]));
      });
      if (options_.center) sum += sum_across(sums[0] + sums[1]);
      squares += sum_across(square_sums[0] + square_sums[1]);
    }
    const double mean = sum * share_;
    return {mean, squares * share_ - mean * mean};
  }

  static FASTLM_INLINE void take_turn(Floats (&chains)[2], Floats latest) {
    chains[0] = chains[1];
    chains[1] = latest;
  }

  const NormOptions& options_;
  const int64_t width_;
  const double share_;  // of one element in a mean
  float* const weight_scratch_;
  float* const bias_scratch_;
  const float* weight_ = nullptr;
  const float* bias_ = nullptr;
};

}  // namespace fastlm::cpu::FASTLM_ISA
