// fastlm._cpu: the entry points of fastlm/backends/contract.py. Each checks its call, and launches the kernel
// of the active instruction set. This file is compiled for the baseline alone.
#include <string_view>
#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "cpu/checks.h"
#include "cpu/instruction_sets.h"
#include "cpu/launch.h"
#include "cpu/packed_weight.h"

namespace fastlm::cpu {
namespace {

std::vector<InstructionSet> instruction_sets;
const InstructionSet* active;  // guarded by the GIL

const Kernels& kernels() {
  return *active->kernels;
}

void set_instruction_set(std::string_view name) {
  const auto found =
      std::ranges::find_if(instruction_sets, [&](const auto& set) { return set.name == name; });
  require(found != instruction_sets.end(), "this CPU cannot run that instruction set");
  active = &*found;
}

void trim_heap() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
               const AttentionOptions& options, const Tensor& stats) {
  AttentionCall call = {q, k, v, out, lse, options, stats};
  check_attention_call(call);
  advise_huge_pages(out);
  launch(kernels().attention, call);
}

void attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out,
                        const Tensor& grad_out, const Tensor& grad_lse, const Tensor& grad_q,
                        const Tensor& grad_k, const Tensor& grad_v, const Tensor& grad_bias,
                        const Tensor& delta, const AttentionOptions& options, const Tensor& stats) {
  AttentionBackwardCall call = {
      {q, k, v, out, {}, options, stats}, grad_out, grad_lse, grad_q, grad_k, grad_v, grad_bias, delta};
  check_attention_backward(call);
  for (const Tensor* grad : {&grad_q, &grad_k, &grad_v, &grad_bias}) advise_huge_pages(*grad);
  launch(kernels().attention_backward, call);
}

void cache_append(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& rotated_q,
                  const CacheUpdate& update, const AttentionOptions& options) {
  const CacheAppendCall call = {
      q, k_cache, v_cache, rotated_q, update, options.key_lengths, options.page_table};
  check_cache_update(q, k_cache, v_cache, update, options);
  check_cache_append(call);
  launch(kernels().cache_append, call);
}

// Saves the caller a tensor and a call. When `out` is as wide as q, it holds the rotated queries in between:
// a row of it is written only after its query has been read.
void append_and_attend(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& out,
                       const CacheUpdate& update, const AttentionOptions& options) {
  check_attention(q, k_cache, v_cache, out, {}, options);
  decline_unless(out.shape[3] == q.shape[3], "it needs equal key and value sizes");
  cache_append(q, k_cache, v_cache, out, update, options);
  attention(update.cos ? out : q, k_cache, v_cache, out, {}, options, {});
}

void norm(const Rows& x, const Rows& residual, const Rows& out, const Rows& total,
          const NormOptions& options) {
  check_norm(x, residual, out, total, options);
  advise_huge_pages(out);
  advise_huge_pages(total);
  launch(kernels().norm, {x, residual, out, total, options});
}

void norm_backward(const Rows& total, const Rows& grad_out, const Rows& grad_total, const Rows& grad_input,
                   const Tensor& grad_weight, const Tensor& grad_bias, const NormOptions& options) {
  const NormBackwardCall call = {total, grad_out, grad_total, grad_input, grad_weight, grad_bias, options};
  check_norm_backward(call);
  advise_huge_pages(grad_input);
  launch(kernels().norm_backward, call);
}

void softmax(const Rows& x, const Rows& out, const FloatPerRow& temperature, bool log) {
  check_softmax(x, out, temperature);
  advise_huge_pages(out);
  launch(kernels().softmax, {x, out, temperature, log});
}

void softmax_backward(const Rows& out, const Rows& grad_out, const Rows& grad_x,
                      const FloatPerRow& temperature, bool log) {
  check_softmax(out, grad_x, temperature);
  require(is_like(grad_out, out), "grad_out must be like out");
  advise_huge_pages(grad_x);
  launch(kernels().softmax_backward, {out, grad_out, grad_x, temperature, log});
}

void softmax_columns(const Tensor& x, const Tensor& grad_out, const Tensor& out, double temperature,
                     bool log) {
  SoftmaxColumnsCall call = {x, grad_out, out, temperature, log};
  for (Tensor* each : {&call.x, &call.grad_out, &call.out}) {
    if (each->ndim != 2) continue;
    *each = {each->data,
             {1, each->shape[0], each->shape[1]},
             {0, each->stride[0], each->stride[1]},
             each->device,
             3,
             each->dtype};
  }
  check_softmax_columns(call);
  advise_huge_pages(out);
  launch(kernels().softmax_columns, call);
}

void cross_entropy(const Tensor& logits, const Tensor& target, const Tensor& loss, const Tensor& stats,
                   int64_t ignore_index, double smoothing) {
  const CrossEntropyCall call = {logits, target, loss, stats, ignore_index, smoothing, {}};
  check_cross_entropy(call);
  launch(kernels().cross_entropy, call);
}

void cross_entropy_backward(const Tensor& logits, const Tensor& target, const Tensor& stats,
                            const Tensor& grad_loss, const Tensor& grad_logits, int64_t ignore_index,
                            double smoothing) {
  const CrossEntropyCall call = {logits, target, grad_loss, stats, ignore_index, smoothing, grad_logits};
  check_cross_entropy(call);
  require(is_like(grad_logits, logits), "grad_logits must be like the logits");
  if (grad_logits.data != logits.data) advise_huge_pages(grad_logits);
  launch(kernels().cross_entropy, call);
}

void sample(const Tensor& logits, const Tensor& tokens, const SamplingOptions& options) {
  check_sampling(logits, tokens, false, options);
  launch(kernels().sampling, {logits, tokens, {}, options});
}

void sampling_probs(const Tensor& logits, const Tensor& probs, const SamplingOptions& options) {
  check_sampling(logits, probs, true, options);
  advise_huge_pages(probs);
  launch(kernels().sampling, {logits, {}, probs, options});
}

void rotary(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& out, bool interleaved,
            bool inverse) {
  const RotaryCall call = {x, cos, sin, out, interleaved, inverse};
  check_rotary(call);
  advise_huge_pages(out);
  launch(kernels().rotary, call);
}

void gated_activation(const Rows& gate, const Rows& up, const Rows& out, py::handle activation) {
  GatedActivationCall call = {gate, up, out, {}, {}, {}};
  binding::read(activation, call.activation);
  check_gated_activation(call);
  advise_huge_pages(out);
  launch(kernels().gated_activation, call);
}

void gated_activation_backward(const Rows& gate, const Rows& up, const Rows& grad_out, const Rows& grad_gate,
                               const Rows& grad_up, py::handle activation) {
  GatedActivationCall call = {gate, up, grad_gate, {}, grad_out, grad_up};
  binding::read(activation, call.activation);
  check_gated_activation(call);
  require(is_like(grad_out, gate) && (up ? is_like(grad_up, gate) : !grad_up),
          "the gradients must be like gate");
  advise_huge_pages(grad_gate);
  advise_huge_pages(grad_up);
  launch(kernels().gated_activation, call);
}

void transposed_copy(const Tensor& x, const Tensor& out) {
  check_transposed_copy({x, out});
  advise_huge_pages(out);
  launch(kernels().transposed_copy, {x, out});
}

void matmul(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& out, bool adds) {
  const MatmulCall call = {a, b, bias, out, adds};
  check_matmul(call);
  advise_huge_pages(out);
  launch(kernels().matmul, call);
}

void packed_linear(const Tensor& x, const Tensor& packed, const Tensor& out, const LinearOptions& options) {
  const LinearCall call = {x, out, open_packed(packed), options};
  check_packed_linear(call);
  advise_huge_pages(out);
  launch(kernels().packed_linear, call);
}

void packed_rows(const Tensor& packed, const Tensor& ids, const Tensor& out) {
  const PackedRowsCall call = {open_packed(packed), ids, out};
  check_packed_rows(call);
  launch(kernels().packed_rows, call);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  binding::initialise(false);
  get_num_threads = py::object(py::module_::import("torch").attr("get_num_threads")).release();
  instruction_sets = usable_instruction_sets();
  active = &instruction_sets.back();

  py::list names;
  for (const InstructionSet& set : instruction_sets) names.insert(0, set.name);
  module.attr("INSTRUCTION_SETS") = py::tuple(names);
  module.def("get_instruction_set", [] { return active->name; });
  module.def("set_instruction_set", set_instruction_set);
  module.def("trim_heap", trim_heap);

  module.def("attention", attention);
  module.def("attention_backward", attention_backward);
  module.def("cache_append", cache_append);
  module.def("append_and_attend", append_and_attend);
  module.def("norm", norm);
  module.def("norm_backward", norm_backward);
  module.def("softmax", softmax);
  module.def("softmax_backward", softmax_backward);
  module.def("softmax_columns", softmax_columns);
  module.def("cross_entropy", cross_entropy);
  module.def("cross_entropy_backward", cross_entropy_backward);
  module.def("sample", sample);
  module.def("sampling_probs", sampling_probs);
  module.def("rotary", rotary);
  module.def("gated_activation", gated_activation);
  module.def("gated_activation_backward", gated_activation_backward);
  module.def("transposed_copy", transposed_copy);
  module.def("matmul", matmul);
  module.def("pack_weight", [](const Tensor& weight, bool gated, const py::function& allocate) {
    return pack_weight(kernels(), weight, gated, allocate);
  });
  module.def("code_weight", [](const Tensor& packed, const py::function& allocate) {
    return code_weight(kernels(), packed, allocate);
  });
  module.def("packed_linear", packed_linear);
  module.def("packed_rows", packed_rows);
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init())
      .def("record", &Program::record)
      .def("__call__", &Program::run);
}

}  // namespace fastlm::cpu
