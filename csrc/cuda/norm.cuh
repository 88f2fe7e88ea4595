// The arithmetic of layer norm and RMS norm, shared by the norm kernel and the linear layer that fuses it.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

namespace fastlm::cuda {

struct Moments {
  float mean;
  float inverse_deviation;
};

struct MomentsScratch {
  float sums[kWarp];
  float squares[kWarp];
};

// A team of warps shares a row, and for_each(visit) visits this thread's elements of it. The mean is taken
// off before squaring, which a row far from zero needs.
template <class ForEach>
__device__ __forceinline__ Moments row_moments(ForEach for_each, int width, int warps,
                                               const NormOptions& options, MomentsScratch& scratch) {
  float mean = 0;
  if (options.center) {
    for_each([&](float value) { mean += value; });
    mean = team_sum(mean, warps, scratch.sums) / width;
  }
  float squares = 0;
  for_each([&](float value) { squares += (value - mean) * (value - mean); });
  return {mean, rsqrtf(team_sum(squares, warps, scratch.squares) / width + options.eps)};
}

// Calls use(pack) with a weight's or bias's elements from `column` on, if it exists.
template <class T, class Use>
__device__ __forceinline__ void with_parameter(const Tensor& parameter, int column, Use use) {
  if (parameter.dtype == DType::float32) {
    use(Pack<float, kPackSize<T>>::load(parameter.at<float>() + column));
  } else if (parameter) {
    use(Pack<T>::load(parameter.at<T>() + column));
  }
}

template <class T, class Input>
__device__ __forceinline__ Pack<T> normalise(const Input& input, int column, Moments moments,
                                             const NormOptions& options) {
  float values[kPackSize<T>];
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) values[i] = (input[i] - moments.mean) * moments.inverse_deviation;
  with_parameter<T>(options.weight, column, [&](const auto& weight) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] *= weight[i];
  });
  with_parameter<T>(options.bias, column, [&](const auto& bias) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) values[i] += bias[i];
  });
  return Pack<T>::of([&](int i) { return values[i]; });
}

}  // namespace fastlm::cuda
