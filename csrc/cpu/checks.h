// The checks that the CPU adds to common/checks.h: of the kernels that only it has, and of the indices inside
// tensors, which it can read without waiting for a device.
#pragma once

#include <algorithm>
#include <string>

#include "common/checks.h"
#include "cpu/calls.h"

namespace fastlm::cpu {

// `subject` is called only on failure, to name what was out of range.
template <class Subject>
void require_within(int64_t value, int64_t lowest, int64_t highest, const char* reason, Subject subject) {
  if (value >= lowest && value <= highest) return;
  throw std::invalid_argument(subject() + " is " + std::to_string(value) + "; expected " +
                              std::to_string(lowest) + " to " + std::to_string(highest) + ", " + reason);
}

inline std::string element(const char* name, int64_t index) {
  return std::string(name) + "[" + std::to_string(index) + "]";
}

// Returns the longest length.
inline int check_cached_layout(const Tensor& k, const Tensor& lengths, const Tensor& table) {
  const int64_t page_size = k.shape[2];
  int longest = 0;
  for (int64_t sequence = 0; sequence < lengths.shape[0]; ++sequence) {
    const int length = *lengths.at<const int32_t>(sequence);
    require_within(length, 0, table ? table.shape[1] * page_size : page_size, "the cache's capacity",
                   [&] { return element("lengths", sequence); });
    for (int64_t page = 0; table && page * page_size < length; ++page) {
      require_within(*table.at<const int32_t>(sequence, page), 0, k.shape[0] - 1, "a page of the cache",
                     [&] { return element(element("page_table", sequence).c_str(), page); });
    }
    longest = std::max(longest, length);
  }
  return longest;
}

// Returns the longest sequence.
inline int check_starts(const Tensor& starts, int64_t tokens, const char* name) {
  const int64_t sequences = starts.shape[0] - 1;
  int longest = 0;
  int previous = 0;
  for (int64_t index = 0; index <= sequences; ++index) {
    const int start = *starts.at<const int32_t>(index);
    require_within(start, index == sequences ? tokens : previous, index == 0 ? 0 : tokens,
                   "rising from 0 to the number of tokens", [&] { return element(name, index); });
    longest = std::max(longest, start - previous);
    previous = start;
  }
  return longest;
}

// Checks where the sequences lie, and sets max_queries and max_keys from what it finds.
inline void measure_sequences(const Tensor& q, const Tensor& k, AttentionOptions& options) {
  options.max_queries = q.shape[2];
  options.max_keys = k.shape[2];
  if (options.key_lengths) options.max_keys = check_cached_layout(k, options.key_lengths, options.page_table);
  if (options.query_starts) {
    options.max_queries = check_starts(options.query_starts, q.shape[2], "cu_seqlens_q");
    options.max_keys = check_starts(options.key_starts, k.shape[2], "cu_seqlens_k");
  }
}

// The same dtype and shape as `model`, with contiguous rows.
inline bool is_like(const Tensor& tensor, const Tensor& model) {
  if (tensor.dtype != model.dtype || tensor.ndim != model.ndim || tensor.ndim == 0) return false;
  if (!std::ranges::equal(tensor.shape, model.shape)) return false;
  const int last = tensor.ndim - 1;
  return tensor.shape[last] == 1 || tensor.stride[last] == 1 ||
         std::count(tensor.shape, tensor.shape + last + 1, 0);
}

inline void check_attention_call(AttentionCall& call) {
  const Tensor& q = call.q;
  check_attention(q, call.k, call.v, call.out, call.lse, call.options);
  require(call.v.shape[3] > 0, "the values must not be empty");
  require(call.options.dropout_p >= 0 && call.options.dropout_p < 1, "dropout_p must be in [0, 1)");
  require(!call.stats || call.stats.is(DType::float32, {q.shape[0], q.shape[1], q.shape[2], 2}),
          "stats must be float32 [B,H,Lq,2]");
  check_writable(call.stats);
  measure_sequences(q, call.k, call.options);
}

inline void check_attention_backward(AttentionBackwardCall& call) {
  check_attention_call(call);
  require(call.stats && !call.options.key_lengths, "it needs the forward pass's stats, and no cache");
  require(call.delta.is(DType::float32, {call.q.shape[0], call.q.shape[1], call.q.shape[2]}),
          "delta must be float32 [B,H,Lq]");
  require(is_like(call.grad_out, call.out) && is_like(call.grad_q, call.q) && is_like(call.grad_k, call.k) &&
              is_like(call.grad_v, call.v) && (!call.grad_lse || is_like(call.grad_lse, call.delta)) &&
              (!call.grad_bias || is_like(call.grad_bias, call.options.bias)),
          "each gradient must be like its tensor");
  check_writable(call.grad_q, call.grad_k, call.grad_v, call.grad_bias, call.delta);
}

inline void check_norm_backward(const NormBackwardCall& call) {
  const Tensor& grad_out = call.grad_out;
  check_rows(grad_out);
  check_norm_options(grad_out, call.options);
  const DType dtype = call.total.dtype == DType::float32 ? DType::float32 : grad_out.dtype;
  require(call.total.is(dtype, {grad_out.shape[0], grad_out.shape[1]}),
          "total must be shaped like grad_out, in its dtype or float32");
  require(is_like(call.grad_input, call.total) &&
              (!call.grad_total || is_like(call.grad_total, call.total)) &&
              (!call.grad_weight || is_like(call.grad_weight, call.options.weight)) &&
              (!call.grad_bias || is_like(call.grad_bias, call.options.bias)),
          "each gradient must be like its tensor");
  check_writable(call.grad_input);
}

inline void check_cross_entropy(const CrossEntropyCall& call) {
  check_rows(call.logits);
  const int64_t rows = call.logits.shape[0];
  require(call.target.is(DType::int64, {rows}) && call.loss.is(DType::float32, {rows}) &&
              call.stats.is(DType::float32, {rows, 2}),
          "target must be int64 [rows], the loss float32 [rows] and stats float32 [rows, 2]");
  check_writable(call.stats, call.grad_logits);
}

inline void check_transposed_copy(const TransposeCall& call) {
  const Tensor& x = call.x;
  require(x.is_floating() && x.ndim == 4 && !std::ranges::count(x.shape, 0),
          "x must be floating, 4-D and not empty");
  require(is_like(call.out, x), "out must be like x, with contiguous rows");
  check_writable(call.out);
}

inline void check_matmul(const MatmulCall& call) {
  const auto [rows, columns] = std::pair(call.a.shape[0], call.b.shape[0]);
  for (const Tensor* side : {&call.a, &call.b}) {
    require(side->is_floating() && side->dtype == call.a.dtype && side->ndim == 2 && side->shape[0] > 0 &&
                side->shape[1] > 0 && side->shape[1] == call.a.shape[1],
            "a and b must be [rows, depth] and [columns, depth] in one floating dtype, and not empty");
    require(side->shape[0] == 1 || side->shape[1] == 1 || side->stride[0] == 1 || side->stride[1] == 1,
            "a and b must each have a stride of 1");
  }
  require(!call.bias || call.bias.is(call.a.dtype, {columns}), "bias must be [columns] in a's dtype");
  require(call.out.is(call.a.dtype, {rows, columns}) || call.out.is(DType::float32, {rows, columns}),
          "out must be [rows, columns] in a's dtype or float32");
  check_writable(call.out);
}

inline void check_cache_append(const CacheAppendCall& call) {
  const auto [batch, heads, queries, size] = call.q.shape;
  check_cached_layout(call.k_cache, call.key_lengths, call.page_table);
  if (!call.update.cos) return;
  require(call.rotated_q.is(call.q.dtype, {batch, heads, queries, size}), "rotated_q must be like q");
  check_writable(call.rotated_q);
  for (int64_t sequence = 0; sequence < batch; ++sequence) {
    require_within(*call.key_lengths.at<const int32_t>(sequence), 0, call.update.cos.shape[0],
                   "the rotary positions in cos and sin", [&] { return element("lengths", sequence); });
  }
}

inline void check_rotary(const RotaryCall& call) {
  const Tensor& x = call.x;
  const auto [batch, heads, length, size] = x.shape;
  require(x.is_floating() && x.is(x.dtype, {batch, heads, length, size}) &&
              call.out.is(x.dtype, {batch, heads, length, size}),
          "x and out must be floating [B,H,L,D], with contiguous rows");
  const int64_t tables = call.cos.shape[0] == 1 ? 1 : batch;
  const int64_t pairs = call.cos.shape[2];
  require(2 * pairs <= size && call.cos.is(DType::float32, {tables, length, pairs}) &&
              call.sin.is(DType::float32, {tables, length, pairs}),
          "cos and sin must be float32 [1 or B, L, R], with 2R <= D");
  check_writable(call.out);
}

inline void check_softmax_columns(const SoftmaxColumnsCall& call) {
  const Tensor& x = call.x;
  require(x.is_floating() && x.ndim == 3 && x.shape[0] > 0 && x.shape[1] > 0 && x.shape[2] > 0,
          "x must be floating, 2-D or 3-D, and not empty");
  const auto is_dense = [&](const Tensor& tensor) {
    return is_like(tensor, x) && (x.shape[1] == 1 || tensor.stride[1] == x.shape[2]) &&
           (x.shape[0] == 1 || tensor.stride[0] == x.shape[1] * x.shape[2]);
  };
  require(is_dense(x) && is_dense(call.out) && (!call.grad_out || is_dense(call.grad_out)),
          "x, grad_out and out must be alike and contiguous");
}

inline void check_gated_activation(const GatedActivationCall& call) {
  const Tensor& gate = call.gate;
  check_rows(gate);
  require((!call.up || is_like(call.up, gate)) && is_like(call.out, gate), "up and out must be like gate");
  check_writable(call.out, call.grad_up);
}

inline void check_packed_dtype(const PackedWeight& weight, const Tensor& rows) {
  require(rows.dtype == weight.dtype || rows.dtype == DType::float32,
          "the rows beside a packed weight must have its dtype or float32");
}

inline void check_packed_linear(const LinearCall& call) {
  check_linear(call.x, call.out, call.options);
  check_packed_dtype(call.weight, call.x);
  require(call.weight.gated == call.options.gated, "gated must be as it was when the weight was packed");
  require(call.weight.depth == call.x.shape[1] &&
              call.weight.rows == call.out.shape[1] * (call.weight.gated ? 2 : 1),
          "the packed weight must be [out features, in features]");
}

inline void check_packed_rows(const PackedRowsCall& call) {
  const int64_t count = call.ids.shape[0];
  check_packed_dtype(call.packed, call.out);
  require(!call.packed.gated, "a gated weight has no rows to look up");
  require(call.ids.is(DType::int64, {count}) && call.out.is(call.out.dtype, {count, call.packed.depth}),
          "ids must be contiguous int64, and out must be [ids, in features]");
  check_writable(call.out);
  for (int64_t index = 0; index < count; ++index) {
    require_within(*call.ids.at<const int64_t>(index), 0, call.packed.rows - 1, "a row of the weight",
                   [&] { return element("ids", index); });
  }
}

// The checks that read a tensor's values.
inline void check_indices(AttentionCall& call) {
  measure_sequences(call.q, call.k, call.options);
}
inline void check_indices(CacheAppendCall& call) {
  check_cache_append(call);
}
inline void check_indices(PackedRowsCall& call) {
  check_packed_rows(call);
}
inline void check_indices(auto&) {}

}  // namespace fastlm::cpu
