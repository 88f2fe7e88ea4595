// The C++ side of fastlm/options.py, which says what each field means.
#pragma once

#include "common/tensor.h"

namespace fastlm {

enum class Activation : int { identity, silu, gelu, gelu_tanh, relu };

// One number for all rows, or a tensor of Stored with one for each.
template <class Value, class Stored>
struct PerRow {
  Value value = 0;
  const Stored* values = nullptr;
  int64_t count = 0;

  FASTLM_INLINE Value operator[](int64_t row) const { return values ? values[row] : value; }
  FASTLM_INLINE bool covers(int64_t rows) const { return !values || count == rows; }
};
using FloatPerRow = PerRow<double, float>;
using IntPerRow = PerRow<int64_t, int64_t>;

struct AttentionOptions {
  float scale;
  int left, right;
  float softcap;
  Tensor mask, key_mask, bias, alibi_slopes, sinks;
  double dropout_p;
  Tensor dropout_seed, query_starts, key_starts;
  int max_queries, max_keys;
  Tensor key_lengths, page_table;
};

struct CacheUpdate {
  Tensor k, v, cos, sin;
};

struct NormOptions {
  Tensor weight, bias;
  float eps = 0;
  bool center = false;
};

struct LinearOptions {
  Tensor bias;
  bool has_norm;
  NormOptions norm;
  Activation activation;
  bool gated;
  Tensor residual;
};

struct SamplingOptions {
  FloatPerRow temperature;
  IntPerRow top_k;
  FloatPerRow top_p, min_p;
  IntPerRow seed, offset;

  // False for NaN too.
  FASTLM_INLINE bool in_range(int64_t row) const {
    return temperature[row] >= 0 && top_k[row] >= 1 && top_p[row] > 0 && top_p[row] <= 1 && min_p[row] >= 0 &&
           min_p[row] <= 1;
  }
};

}  // namespace fastlm
