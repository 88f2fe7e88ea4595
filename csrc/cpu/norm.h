// Layer norm and RMS norm of one row, for the norm kernel and for the linear layer that fuses it.
#pragma once

#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {

class RowNorm {
 public:
  RowNorm(Arena& arena, const NormOptions& options, int64_t width)
      : options_(options),
        width_(width),
        weight_scratch_(arena.take<float>(width)),
        bias_scratch_(arena.take<float>(width)) {}

  // Comes once, before the first row.
  void read_parameters() {
    weight_ = as_floats(options_.weight, weight_scratch_);
    bias_ = as_floats(options_.bias, bias_scratch_);
  }

  // The result is rounded to Rounded, and stored as Out.
  template <class Rounded, class In, class Out>
  void apply(const In* row, Out* out) const {
    const auto value = [=](int64_t start, auto extent) FASTLM_LAMBDA { return load(row + start, extent); };
    if (!options_.center) return rescale<Rounded>(value, out);
    // The second sum finds what rounding took from the first, which matters when the mean dwarfs the spread.
    const float mean = row_sum(width_, value) / width_;
    const auto shifted = [=](int64_t start, auto extent)
                             FASTLM_LAMBDA { return value(start, extent) - mean; };
    const float rest = row_sum(width_, shifted) / width_;
    rescale<Rounded>([=](int64_t start, auto extent) FASTLM_LAMBDA { return shifted(start, extent) - rest; },
                     out);
  }

 private:
  template <class Rounded, class Value, class Out>
  FASTLM_INLINE void rescale(Value value, Out* out) const {
    const double squares = row_sum(width_, [=](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats x = value(start, extent);
      return x * x;
    });
    const float scale = 1 / __builtin_sqrt(squares / width_ + options_.eps);
    const float* weight = weight_;
    const float* bias = bias_;
    for_vectors(width_, [=](int64_t start, auto extent) FASTLM_LAMBDA {
      Floats y = value(start, extent) * scale;
      if (weight) y *= load(weight + start, extent);
      if (bias) y += load(bias + start, extent);
      store(out + start, std::is_same_v<Rounded, Out> ? y : round_to<Rounded>(y), extent);
    });
  }

  const NormOptions& options_;
  const int64_t width_;
  float* const weight_scratch_;
  float* const bias_scratch_;
  const float* weight_ = nullptr;
  const float* bias_ = nullptr;
};

}  // namespace fastlm::cpu::FASTLM_ISA
