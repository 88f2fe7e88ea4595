// Cross-entropy of rows of logits. A thread owns a run of rows. Forward, it finds their LogSums; backward is
// then elementwise. Both are bound by memory once the rows outgrow the cache, and never read an ignored row.
#include "cpu/log_sums.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

template <class T>
float element(const T* row, int64_t column) {
  return load(row + column, Part{1})[0];
}

template <class T>
void row_losses(const CrossEntropyCall& call, Range rows) {
  const int64_t width = call.logits.shape[1];
  const int64_t* labels = call.target.at<const int64_t>();
  const auto counts = [&](int64_t row) FASTLM_LAMBDA {
    return labels[row] != call.ignore_index && labels[row] >= 0 && labels[row] < width;
  };
  LogSums sums;
  sums.measure<T>(call.logits, {}, rows, [&](int64_t row) FASTLM_LAMBDA { return counts(row) ? log2_e : 0; });
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* loss = call.loss.at<float>(row);
    float* stats = call.stats.at<float>(row);
    if (!counts(row)) {
      *loss = stats[0] = stats[1] = labels[row] == call.ignore_index ? 0 : not_a_number;
      continue;
    }
    const T* x = call.logits.at<const T>(row);
    const float peak = sums.peaks[row - rows.begin];
    double gap = double(peak) - element(x, labels[row]);
    if (call.smoothing) {
      const double gaps = row_sum(
          width, [=](int64_t start, auto extent) FASTLM_LAMBDA { return peak - load(x + start, extent); });
      gap = (1 - call.smoothing) * gap + call.smoothing * gaps / width;
    }
    *loss = gap + sums.logarithms[row - rows.begin];
    stats[0] = peak;
    stats[1] = 1 / sums.totals[row - rows.begin];
  }
}

template <class T>
void row_gradient(const CrossEntropyCall& call, int64_t row) {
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
  const double chosen = known ? double(exp2(splat(element(x, label) - peak) * float(log2_e))[0]) * share : 0;
  const Floats scale = splat(share * grad);
  const Floats shift = splat(-call.smoothing / width * grad);
  for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    store(out + start,
          fma(exp2<is_coarse<T>>((load(x + start, extent) - peak) * float(log2_e)), scale, shift), extent);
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
    if (!call.grad_logits)
      return for_row_runs(rows, call.logits.shape[1], [&](Range run) { row_losses<T>(call, run); });
    for (int64_t row = rows.begin; row < rows.end; ++row) row_gradient<T>(call, row);
  });
}

}  // namespace

extern constinit const Kernel<CrossEntropyCall> cross_entropy = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
