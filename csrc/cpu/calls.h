// What module.cpp hands to the kernels: one struct of checked arguments for each call, and each instruction
// set's table of kernels.
//
// A kernel neither allocates, throws nor starts threads. It plans a call, and then every thread of a team
// runs it, so a list of calls can be run in one parallel region with a barrier after each.
#pragma once

#include "common/options.h"

namespace fastlm::cpu {

struct AttentionCall {
  Tensor q, k, v, out, lse;
  AttentionOptions options;  // max_queries and max_keys are exact, in every layout
  Tensor stats;  // float32 [B,H,Lq,2]: a row's largest score, and that score's weight; 0 if it sees no key
};

struct AttentionBackwardCall : AttentionCall {
  Tensor grad_out, grad_lse, grad_q, grad_k, grad_v, grad_bias, delta;
};

struct CacheAppendCall {
  Tensor q, k_cache, v_cache, rotated_q;
  CacheUpdate update;
  Tensor key_lengths, page_table;
};

struct NormCall {
  Tensor x, residual, out, total;
  NormOptions options;
};

struct NormBackwardCall {
  Tensor total, grad_out, grad_total, grad_input, grad_weight, grad_bias;
  NormOptions options;
};

struct SoftmaxCall {
  Tensor x, out;
  FloatPerRow temperature;
  bool log;
};

struct SoftmaxBackwardCall {
  Tensor out, grad_out, grad_x;
  FloatPerRow temperature;
  bool log;
};

// With `grad_out` it is the backward pass: `x` is the forward pass's output, and `out` its input's gradient.
struct SoftmaxColumnsCall {
  Tensor x, grad_out, out;
  double temperature;
  bool log;
};

// With `grad_logits` it is the backward pass, and `loss` is the loss's gradient.
struct CrossEntropyCall {
  Tensor logits, target, loss;
  Tensor stats;  // a row's largest logit, and that logit's probability
  int64_t ignore_index;
  double smoothing;
  Tensor grad_logits;
};

struct SamplingCall {
  Tensor logits, tokens, probs;  // tokens or probs
  SamplingOptions options;
};

struct RotaryCall {
  Tensor x, cos, sin, out;
  bool interleaved, inverse;
};

// With `grad_out` it is the backward pass, and `out` is the gate's gradient.
struct GatedActivationCall {
  Tensor gate, up, out;
  Activation activation;
  Tensor grad_out, grad_up;
};

struct TransposeCall {
  Tensor x, out;
};

struct MatmulCall {
  Tensor a, b, bias, out;
  bool adds;
};

// The right side of a matrix product is stored as panels, each [depth][panel_width], with the depth padded
// with zeros to a multiple of depth_step. bfloat16 is stored [depth / 2][panel_width][2], which is what the
// dot-product instructions read. No instruction set has a layout of its own.
inline constexpr int panel_width = 32;
inline constexpr int depth_step = 32;

// bfloat16 panels in 12 bits a weight, with nothing lost. A weight's high byte, its sign and most of its
// exponent, is nearly always one of 16, so a 4-bit code stands for it. The few outliers are listed.
struct Coding {
  static constexpr uint32_t end_mark = ~0u;

  bool is_used;
  uint8_t table[16];
  uint32_t* first_outliers;  // by panel
  uint32_t* outliers;        // index in the panel << 8 | high byte; each panel's rise, up to an end mark
};

// A weight [rows, depth] whose rows became the panels' columns. A gated panel has 16 gate rows, then their 16
// up rows.
struct PackedWeight {
  void* panels;
  int64_t rows, depth;
  DType dtype;
  bool gated;
  Coding coding;

  FASTLM_INLINE int64_t padded_depth() const { return (depth + depth_step - 1) / depth_step * depth_step; }
  FASTLM_INLINE int64_t panel_size() const { return padded_depth() * panel_width; }
  FASTLM_INLINE int64_t panel_count() const { return (rows + panel_width - 1) / panel_width; }
  FASTLM_INLINE int64_t panel_bytes() const {
    return coding.is_used ? panel_size() * 3 / 2 : panel_size() * size_of(dtype);
  }
};

struct PackCall {
  Tensor weight;
  PackedWeight packed;
};

// With `counts` it only counts each panel's outliers, the end mark included.
struct CodeCall {
  PackedWeight plain;
  const uint8_t* table;
  uint32_t* counts;
  PackedWeight coded;
};

struct PackedRowsCall {
  PackedWeight packed;
  Tensor ids, out;
};

struct LinearCall {
  Tensor x, out;
  PackedWeight weight;
  LinearOptions options;
};

struct Plan {
  double cycles;  // a rough guess for one thread, which decides how many threads are worth waking
  int64_t own_bytes = 0;
  int64_t shared_bytes = 0;
};

// Of a worker's share of some items: how many it has begun, and above those 32 bits how many others have
// taken.
struct alignas(128) Claims {
  uint64_t counts;
};

struct Team {
  Claims* claims;  // by worker; zero after each barrier

  virtual void wait(int index, int threads) = 0;
};

// One thread of a team. Its scratch memory is 64-byte aligned and holds garbage.
struct Worker {
  int index, count;
  void* own;
  void* shared;
  Team* team;
};

template <class Call>
struct Kernel {
  Plan (*plan)(const Call&, int threads);  // its scratch memory also serves any smaller team
  void (*run)(const Call&, const Worker&);
};

struct Kernels {
  const Kernel<AttentionCall>& attention;
  const Kernel<AttentionBackwardCall>& attention_backward;
  const Kernel<CacheAppendCall>& cache_append;
  const Kernel<NormCall>& norm;
  const Kernel<NormBackwardCall>& norm_backward;
  const Kernel<SoftmaxCall>& softmax;
  const Kernel<SoftmaxBackwardCall>& softmax_backward;
  const Kernel<SoftmaxColumnsCall>& softmax_columns;
  const Kernel<CrossEntropyCall>& cross_entropy;
  const Kernel<SamplingCall>& sampling;
  const Kernel<RotaryCall>& rotary;
  const Kernel<GatedActivationCall>& gated_activation;
  const Kernel<TransposeCall>& transposed_copy;
  const Kernel<MatmulCall>& matmul;
  const Kernel<PackCall>& pack_weight;
  const Kernel<CodeCall>& code_weight;
  const Kernel<PackedRowsCall>& packed_rows;
  const Kernel<LinearCall>& packed_linear;
};

}  // namespace fastlm::cpu
