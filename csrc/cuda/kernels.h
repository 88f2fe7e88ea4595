// The entry points of the CUDA back end, free of CUDA's headers. fastlm/backends/contract.py says what each
// does.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "common/options.h"

namespace fastlm::cuda {

struct Stream {
  void* handle;
  int device;
};

// Gives device memory that stays valid for the work queued on the stream during this call.
using Allocate = std::function<float*(size_t count)>;

constexpr int kFewQueries = 16;

extern const bool kOnGpu;
extern const int kRuntimeVersion;

// Why no kernel can be launched on this machine, or nothing.
std::string driver_problem();

// For at most kFewQueries. `update` may be empty; otherwise it is stored in k and v first.
void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
               const CacheUpdate& update, const AttentionOptions& options, const Allocate& allocate,
               Stream stream);
void tiled_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
                     const AttentionOptions& options, const Allocate& allocate, Stream stream);
void norm(const Tensor& x, const Tensor& residual, const Tensor& out, const Tensor& total,
          const NormOptions& options, Stream stream);
void softmax(const Tensor& x, const Tensor& out, const FloatPerRow& temperature, bool log, Stream stream);
// `result` is the tokens or, if `probs`, the distribution that they would be drawn from.
void sample(const Tensor& logits, const Tensor& result, bool probs, const SamplingOptions& options,
            Stream stream);
void linear(const Tensor& x, const Tensor& weight, const Tensor& out, const LinearOptions& options,
            Stream stream);

}  // namespace fastlm::cuda
