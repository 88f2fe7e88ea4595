// fastlm._cuda: binds the kernels under the names and signatures of fastlm/backends/contract.py.
#include "common/binding.h"
#include "cuda/kernels.h"

namespace fastlm::cuda {
namespace {

namespace py = pybind11;

// torch's current stream on the tensor's device.
Stream stream_of(const Tensor& tensor) {
  require(bool(tensor), "the first argument must be a tensor");
  Stream stream = {nullptr, tensor.device};
  if (kOnGpu && binding::torch.exchange->current_work_stream(kDLCUDA, tensor.device, &stream.handle)) {
    throw py::error_already_set();
  }
  return stream;
}

void attend(py::handle query, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
            const CacheUpdate& update, const AttentionOptions& options) {
  const Tensor q = query.cast<Tensor>();
  // The workspace comes from torch's allocator, which orders its reuse on the stream and within a graph.
  py::object workspace;
  const Allocate allocate = [&](size_t count) {
    workspace = query.attr("new_empty")(count * sizeof(float) / size_of(q.dtype));
    return workspace.cast<Tensor>().at<float>();
  };
  if (!update.k && (q.shape[2] > kFewQueries || options.query_starts)) {
    tiled_attention(q, k, v, out, lse, options, allocate, stream_of(q));
  } else {
    attention(q, k, v, out, lse, update, options, allocate, stream_of(q));
  }
}

void bind(py::module_& module) {
  binding::initialise(kOnGpu);
  module.attr("RUNTIME_VERSION") = kRuntimeVersion;
  module.def("driver_problem", &driver_problem);

  py::list names;
  const auto kernel = [&](const char* name, auto function) {
    module.def(name, function);
    names.append(name);
  };
  kernel("attention", [](py::handle q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
                         const AttentionOptions& options, py::handle saved) {
    decline_unless(saved.is_none(), "it has no backward pass");
    attend(q, k, v, out, lse, {}, options);
  });
  kernel("append_and_attend",
         [](py::handle q, const Tensor& k, const Tensor& v, const Tensor& out, const CacheUpdate& update,
            const AttentionOptions& options) { attend(q, k, v, out, {}, update, options); });
  kernel("norm", [](const Rows& x, const Rows& residual, const Rows& out, const Rows& total,
                    const NormOptions& options) { norm(x, residual, out, total, options, stream_of(x)); });
  kernel("softmax", [](const Rows& x, const Rows& out, const FloatPerRow& temperature, bool log) {
    softmax(x, out, temperature, log, stream_of(x));
  });
  kernel("sample", [](const Tensor& logits, const Tensor& tokens, const SamplingOptions& options) {
    sample(logits, tokens, false, options, stream_of(logits));
  });
  kernel("sampling_probs", [](const Tensor& logits, const Tensor& probs, const SamplingOptions& options) {
    sample(logits, probs, true, options, stream_of(logits));
  });
  kernel("linear", [](const Tensor& x, const Tensor& weight, const Tensor& out,
                      const LinearOptions& options) { linear(x, weight, out, options, stream_of(x)); });
  module.attr("KERNELS") = py::tuple(names);
}

}  // namespace
}  // namespace fastlm::cuda

PYBIND11_MODULE(_cuda, module) {
  fastlm::cuda::bind(module);
}
