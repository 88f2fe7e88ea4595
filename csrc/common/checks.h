// What each entry point checks before it touches memory, the same on the CPU and on a GPU. Users meet the
// operations' own errors first; these keep a wrong call to an extension from becoming a crash.
#pragma once

#include "common/options.h"

namespace fastlm {

inline void check_rows(const Tensor& x) {
  require(x.is_floating() && x.is(x.dtype, {x.shape[0], x.shape[1]}) && x.shape[0] > 0 && x.shape[1] > 0,
          "the input must be floating, 2-D and not empty, with contiguous rows");
}

// In an expanded tensor, one row's result would overwrite another's.
inline void check_writable(const auto&... outputs) {
  const auto is_expanded = [](const Tensor& tensor) {
    bool repeats = false;
    for (int dimension = 0; dimension < tensor.ndim; ++dimension) {
      if (tensor.shape[dimension] == 0) return false;
      repeats |= tensor.shape[dimension] > 1 && tensor.stride[dimension] == 0;
    }
    return repeats;
  };
  require(!(is_expanded(outputs) || ...),
          "an output is expanded; expected memory of its own for each element");
}

inline void check_norm_options(const Tensor& x, const NormOptions& options) {
  for (const Tensor* parameter : {&options.weight, &options.bias}) {
    require(
        !*parameter || parameter->is(x.dtype, {x.shape[1]}) || parameter->is(DType::float32, {x.shape[1]}),
        "a norm's weight and bias must be [width], in the input's dtype or float32");
  }
}

inline void check_norm(const Tensor& x, const Tensor& residual, const Tensor& out, const Tensor& total,
                       const NormOptions& options) {
  check_rows(x);
  check_norm_options(x, options);
  require(out.is(x.dtype, {x.shape[0], x.shape[1]}), "out must be like x");
  check_writable(out, total);
  require(bool(residual) == bool(total), "residual and total come together");
  if (!residual) return;
  const DType dtype = residual.dtype == DType::float32 ? DType::float32 : x.dtype;
  require(residual.is(dtype, {x.shape[0], x.shape[1]}) && total.is(dtype, {x.shape[0], x.shape[1]}),
          "residual and total must be shaped like x, in its dtype or float32");
}

inline void check_softmax(const Tensor& x, const Tensor& out, const FloatPerRow& temperature) {
  check_rows(x);
  require(out.is(x.dtype, {x.shape[0], x.shape[1]}), "out must be like x");
  check_writable(out);
  require(temperature.covers(x.shape[0]), "a temperature tensor must be [rows]");
}

// `result` is int64 tokens [rows], or float32 probabilities [rows, width].
inline void check_sampling(const Tensor& logits, const Tensor& result, bool probs,
                           const SamplingOptions& options) {
  check_rows(logits);
  const int64_t rows = logits.shape[0];
  require(logits.shape[1] <= 1 << 22, "the vocabulary must be at most 2**22");
  require(probs ? result.is(DType::float32, {rows, logits.shape[1]}) : result.is(DType::int64, {rows}),
          "the result must be int64 [rows] for tokens, or float32 [rows, width] for probabilities");
  check_writable(result);
  require(options.temperature.covers(rows) && options.top_k.covers(rows) && options.top_p.covers(rows) &&
              options.min_p.covers(rows) && options.seed.covers(rows) && options.offset.covers(rows),
          "a sampling option's tensor must be [rows]");
}

// Everything but the weight, whose layout is the back end's own.
inline void check_linear(const Tensor& x, const Tensor& out, const LinearOptions& options) {
  check_rows(x);
  check_norm_options(x, options.norm);
  const int64_t width = out.shape[1];
  require(out.is(x.dtype, {x.shape[0], width}) && width > 0, "out must have x's dtype and rows");
  check_writable(out);
  require(!options.bias || options.bias.is(x.dtype, {options.gated ? 2 * width : width}),
          "bias must have x's dtype and one value for each row of the weight");
  require(!options.residual || options.residual.is(x.dtype, {x.shape[0], width}),
          "residual must be like out");
}

// q, k and v, and the options that say where the keys lie.
inline void check_attention_layout(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const AttentionOptions& options) {
  const auto [batch, heads, queries, size] = q.shape;
  require(
      q.is_floating() && q.is(q.dtype, {batch, heads, queries, size}) && batch && heads && queries && size,
      "q must be floating, 4-D and not empty, with contiguous rows");
  const int64_t pages = options.page_table ? k.shape[0] : batch;
  require(k.is(q.dtype, {pages, k.shape[1], k.shape[2], size}) && k.shape[1] > 0 && heads % k.shape[1] == 0 &&
              v.is(q.dtype, {pages, k.shape[1], k.shape[2], v.shape[3]}),
          "k and v must match q and each other");
  require(!options.key_lengths || options.key_lengths.is(DType::int32, {batch}), "lengths must be int32 [B]");
  const Tensor& table = options.page_table;
  require(!table || (options.key_lengths && table.is(DType::int32, {batch, table.shape[1]})),
          "page_table must be int32 [B, pages], and needs lengths");
  require(queries < 1 << 30 && k.shape[2] < 1 << 30 && k.shape[2] * (table ? table.shape[1] : 1) < 1 << 30,
          "a sequence must be shorter than 2**30");
  require(options.left >= 0 && options.left <= 1 << 30 && options.right >= 0 && options.right <= 1 << 30,
          "each side of the window must be in [0, 2**30]");
}

inline void check_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                            const Tensor& lse, const AttentionOptions& options) {
  check_attention_layout(q, k, v, options);
  const auto [batch, heads, queries, size] = q.shape;
  require(out.is(q.dtype, {batch, heads, queries, v.shape[3]}), "out must be [B,H,Lq,Dv] in q's dtype");
  require(!lse || lse.is(DType::float32, {batch, heads, queries}), "lse must be float32 [B,H,Lq]");
  check_writable(out, lse);

  const int64_t scores[4] = {batch, heads, queries, k.shape[2]};
  for (const Tensor* dense : {&options.mask, &options.bias}) {
    for (int dimension = 0; *dense && dimension < 4; ++dimension) {
      require(
          dense->ndim == 4 && (dense->shape[dimension] == 1 || dense->shape[dimension] == scores[dimension]),
          "mask and bias must broadcast to [B,H,Lq,Lk]");
    }
  }
  require(!options.mask || options.mask.dtype == DType::boolean, "mask must be boolean");
  require(!options.bias || options.bias.dtype == q.dtype || options.bias.dtype == DType::float32,
          "bias must have q's dtype or float32");
  require(!options.key_mask || options.key_mask.is(DType::boolean, {batch, k.shape[2]}),
          "key_mask must be boolean [B,Lk]");
  require(
      !(options.mask || options.key_mask || options.bias) || !(options.query_starts || options.key_lengths),
      "masks and bias need the dense layout");

  const int64_t sequences = options.query_starts ? options.query_starts.shape[0] - 1 : batch;
  require(!options.query_starts || (batch == 1 && !options.key_lengths && sequences >= 1 &&
                                    options.query_starts.is(DType::int32, {sequences + 1}) &&
                                    options.key_starts.is(DType::int32, {sequences + 1})),
          "the packed layout needs B = 1 and int32 starts of one size");
  const Tensor& slopes = options.alibi_slopes;
  require(!slopes || slopes.is(DType::float32, {1, heads}) || slopes.is(DType::float32, {sequences, heads}),
          "alibi_slopes must be float32 [1 or sequences, H]");
  require(!options.sinks || options.sinks.is(DType::float32, {heads}), "sinks must be float32 [H]");
  require(options.dropout_p == 0 || options.dropout_seed.is(DType::int64, {1}),
          "dropout needs an int64 seed");
}

inline void check_cache_update(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache,
                               const CacheUpdate& update, const AttentionOptions& options) {
  check_attention_layout(q, k_cache, v_cache, options);
  const auto [batch, heads, queries, size] = q.shape;
  check_writable(k_cache, v_cache);
  require(bool(options.key_lengths), "a cache update needs lengths");
  require(update.k.is(q.dtype, {batch, k_cache.shape[1], queries, size}) &&
              update.v.is(q.dtype, {batch, k_cache.shape[1], queries, v_cache.shape[3]}),
          "the new k and v must be [B,Hkv,Lq,D] in q's dtype");
  if (!update.cos && !update.sin) return;
  require(size % 2 == 0 && update.cos.is(DType::float32, {update.cos.shape[0], size / 2}) &&
              update.sin.is(DType::float32, {update.cos.shape[0], size / 2}),
          "cos and sin must be float32 [positions, D / 2]");
}

}  // namespace fastlm
