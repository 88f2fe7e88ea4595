// softmax(x / temperature), its logarithm, and their gradients. A thread owns a run of rows. Forward, it
// makes three passes over each: the maximum, the exponentials, the result. Bound by the exponentials until
// the rows outgrow the cache.
#include "cpu/log_sums.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// What a temperature does to a row. Its divisions would cost as much as a narrow row, so rows share them.
struct Cooling : Reciprocal {
  double temperature;
  float factor;

  explicit Cooling(double temperature)
      : Reciprocal(temperature), temperature(temperature), factor(exp2_factor(temperature)) {}

  FASTLM_INLINE const Cooling& at(double wanted) {
    return wanted == temperature ? *this : *this = Cooling(wanted);
  }
};

template <class T>
void softmax_row(const T* x, const T* next, T* out, int64_t width, Floats largest, float factor,
                 float* scratch) {
  float* weights = std::is_same_v<T, float> ? reinterpret_cast<float*>(out) : scratch;
  const float scale = 1 / row_sum(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
                        prefetch(next + start);
                        prefetch(out + start);
                        const Floats weight =
                            exp2<is_coarse<T>>((load(x + start, extent) - largest) * factor);
                        store(weights + start, weight, extent);
                        return weight;
                      });
  for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    store(out + start, load(weights + start, extent) * scale, extent);
  });
}

template <class T>
void log_softmax_rows(const SoftmaxCall& call, Range rows, Cooling& cooling) {
  const int64_t width = call.x.shape[1];
  LogSums sums;
  sums.measure<T>(call.x, call.out, rows,
                  [&](int64_t row) FASTLM_LAMBDA { return cooling.at(call.temperature[row]).factor; });
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const T* x = call.x.at<const T>(row);
    T* out = call.out.at<T>(row);
    const Reciprocal scale = cooling.at(call.temperature[row]);
    const float largest = sums.peaks[row - rows.begin];
    const Floats shift = splat(-sums.logarithms[row - rows.begin]);
    for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
      store(out + start, fma((load(x + start, extent) - largest) * scale.first, splat(scale.second), shift),
            extent);
    });
  }
}

Plan plan(const SoftmaxCall& call, int) {
  const int64_t width = call.x.shape[1];
  const bool needs_row = !call.log && call.x.dtype != DType::float32;  // else the weights wait in `out`
  return {call.x.shape[0] * (100 + 10.0 * width / lanes), needs_row ? width * int64_t{sizeof(float)} : 0};
}

void run(const SoftmaxCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const int64_t width = call.x.shape[1];
  const Range rows = share(worker, call.x.shape[0]);
  Cooling cooling(1);
  with_type(call.x.dtype, [&]<class T>(T) {
    if (call.log)
      return for_row_runs(rows, width, [&](Range run) { log_softmax_rows<T>(call, run, cooling); });
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const T* x = call.x.at<const T>(row);
      softmax_row(x, next_row<T>(call.x, row), call.out.at<T>(row), width, largest_of(x, width),
                  cooling.at(call.temperature[row]).factor, static_cast<float*>(worker.own));
    }
  });
}

template <bool log, class T>
void differentiate_row(const SoftmaxBackwardCall& call, int64_t row, const Reciprocal cooling) {
  const int64_t width = call.out.shape[1];
  const T* out = call.out.at<const T>(row);
  const T* grad_out = call.grad_out.at<const T>(row);
  T* grad_x = call.grad_x.at<T>(row);
  const float total = row_sum(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    prefetch(grad_x + start);
    const Floats grad = load(grad_out + start, extent);
    return log ? grad : grad * load(out + start, extent);
  });
  const T* next = next_row<T>(call.grad_out, row);
  for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    prefetch(next + start);
    const Floats y = load(out + start, extent);
    const Floats grad = load(grad_out + start, extent);
    const Floats result = softmax_gradient<log>(y, grad, splat(total));
    store(grad_x + start, result * cooling.first * cooling.second, extent);
  });
}

Plan plan(const SoftmaxBackwardCall& call, int) {
  return {call.out.shape[0] * (100 + 6.0 * call.out.shape[1] / lanes)};
}

void run(const SoftmaxBackwardCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const Range rows = share(worker, call.out.shape[0]);
  Cooling cooling(1);
  with_type(call.out.dtype, [&]<class T>(T) {
    const auto differentiate = call.log ? differentiate_row<true, T> : differentiate_row<false, T>;
    for (int64_t row = rows.begin; row < rows.end; ++row)
      differentiate(call, row, cooling.at(call.temperature[row]));
  });
}

}  // namespace

extern constinit const Kernel<SoftmaxCall> softmax = {plan, run};
extern constinit const Kernel<SoftmaxBackwardCall> softmax_backward = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
