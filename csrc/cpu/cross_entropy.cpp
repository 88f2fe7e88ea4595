// Cross-entropy of rows of logits. A thread owns a run of rows. Forward, it finds a row's peak and the sum of
// its exponentials, kept apart so that a large peak cannot round the sum away; backward is then elementwise.
// Both are bound by memory once the rows outgrow the cache, and never read an ignored row.
#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

template <class T>
float element(const T* row, int64_t column) {
  return load(row + column, Part{1})[0];
}

template <class T>
void row_loss(const CrossEntropyCall& call, int64_t row) {
  const int64_t width = call.logits.shape[1];
  const int64_t label = *call.target.at<const int64_t>(row);
  float* loss = call.loss.at<float>(row);
  float* stats = call.stats.at<float>(row);
  if (label == call.ignore_index || label < 0 || label >= width) {
    *loss = stats[0] = stats[1] = label == call.ignore_index ? 0 : not_a_number;
    return;
  }
  const T* x = call.logits.at<const T>(row);
  const T* next = next_row<T>(call.logits, row);
  const Floats peak =
      row_max(width, [=](int64_t start, auto extent) FASTLM_LAMBDA { return load(x + start, extent); });
  const double total = row_sum(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    prefetch(next + start);
    return exp2((load(x + start, extent) - peak) * float(log2_e));
  });
  double gap = double(peak[0]) - element(x, label);
  if (call.smoothing) {
    const double gaps = row_sum(
        width, [=](int64_t start, auto extent) FASTLM_LAMBDA { return peak - load(x + start, extent); });
    gap = (1 - call.smoothing) * gap + call.smoothing * gaps / width;
  }
  *loss = gap + __builtin_log(total);
  stats[0] = peak[0];
  stats[1] = 1 / total;
}

template <class T>
void row_gradient(const CrossEntropyCall& call, int64_t row) {
  constexpr bool coarse = std::is_same_v<T, BFloat16>;
  const int64_t width = call.logits.shape[1];
  const int64_t label = *call.target.at<const int64_t>(row);
  T* out = call.grad_logits.at<T>(row);
  if (label == call.ignore_index) return fill_zeros(out, width);
  const T* x = call.logits.at<const T>(row);
  const float peak = call.stats.at<const float>(row)[0];
  const float share = call.stats.at<const float>(row)[1];
  const float grad = *call.loss.at<const float>(row);
  const bool known = label >= 0 && label < width;
  // Read first, because the gradient may replace the logits.
  const double chosen = known ? __builtin_exp(double(element(x, label)) - peak) * share : 0;
  const Floats scale = splat(share * grad);
  const Floats shift = splat(-call.smoothing / width * grad);
  for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    store(out + start, fma(exp2<coarse>((load(x + start, extent) - peak) * float(log2_e)), scale, shift),
          extent);
  });
  if (known)
    store(out + label, splat((chosen - (1 - call.smoothing) - call.smoothing / width) * grad), Part{1});
}

Plan plan(const CrossEntropyCall& call, int) {
  return {call.logits.shape[0] * (100 + 8.0 * call.logits.shape[1] / lanes)};
}

void run(const CrossEntropyCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const Range rows = share(worker, call.logits.shape[0]);
  with_type(call.logits.dtype, [&]<class T>(T) {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      call.grad_logits ? row_gradient<T>(call, row) : row_loss<T>(call, row);
  });
}

}  // namespace

extern constinit const Kernel<CrossEntropyCall> cross_entropy = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
