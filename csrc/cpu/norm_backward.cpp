// The gradients of layer norm and RMS norm. A thread owns a run of rows, measures each again while it is in
// the cache, and keeps its own sums of the parameters' gradients, which are added up in order at the end.
#include "cpu/norm.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// So many rows are summed in float32 and their sums in float64, so that error does not grow with the rows.
constexpr int64_t float_sum_rows = 64;

struct Scratch {
  RowNorm norm;
  int64_t padded;
  float* recent;  // the sums of the latest rows: the weight's gradient, and then the bias's

  Scratch(Arena& arena, const NormBackwardCall& call)
      : norm(arena, call.options, call.total.shape[1]),
        padded(round_up(call.total.shape[1], cache_line)),
        recent(arena.take<float>(2 * padded)) {}
};

template <class Total, class T>
void differentiate_row(const NormBackwardCall& call, const Scratch& scratch, int64_t row) {
  const int64_t width = call.total.shape[1];
  const Total* x = call.total.at<const Total>(row);
  const T* grad_out = call.grad_out.at<const T>(row);
  const Total* grad_total = call.grad_total.at<const Total>(row);
  Total* grad_input = call.grad_input.at<Total>(row);
  const float* weight = scratch.norm.weight();
  float* weight_sums = call.grad_weight ? scratch.recent : nullptr;
  float* bias_sums = call.grad_bias ? scratch.recent + scratch.padded : nullptr;
  const RowNorm::Scaling normalised = scratch.norm.scaling(x, grad_out);

  double sum = 0, along = 0;  // of the normalised row's gradient, alone and times that row
  for (int64_t first = 0; first < width; first += float_sum_length) {
    Floats sums = {}, products = {};
    for_vectors(min(float_sum_length, width - first),
                [&, normalised](int64_t offset, auto extent) FASTLM_LAMBDA {
                  const int64_t start = first + offset;
                  __builtin_prefetch(grad_input + start);
                  const Floats y = fill_rest(normalised(load(x + start, extent)), extent, 0);
                  Floats grad = load(grad_out + start, extent);
                  if (weight_sums) store(weight_sums + start, fma(grad, y, load(weight_sums + start)));
                  if (bias_sums) store(bias_sums + start, grad + load(bias_sums + start));
                  if (weight) grad *= load(weight + start, extent);
                  sums += grad;
                  products += grad * y;
                });
    sum += sum_across(sums);
    along += sum_across(products);
  }

  const float mean = call.options.center ? sum / width : 0;
  const Floats slope = splat(-along / width);
  const Total* next = next_row<Total>(call.total, row);
  for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    __builtin_prefetch(next + start);
    Floats grad = load(grad_out + start, extent);
    if (weight) grad *= load(weight + start, extent);
    grad = fma(normalised(load(x + start, extent)), slope, grad - mean) * normalised.scale;
    store(grad_input + start, grad_total ? grad + load(grad_total + start, extent) : grad, extent);
  });
}

// Adds up the workers' sums, which lie `stride` apart.
void write_parameter(const Tensor& grad, const double* sums, int64_t stride, const Worker& worker) {
  if (!grad) return;
  const int64_t width = grad.shape[0];
  const Range vectors = share(worker, divide_up(width, lanes));
  with_type(grad.dtype, [&]<class T>(T) {
    for (int64_t start = vectors.begin * lanes; start < vectors.end * lanes; start += lanes) {
      double totals[lanes] = {};
      for (int index = 0; index < worker.count; ++index) {
        for (int lane = 0; lane < lanes; ++lane) totals[lane] += sums[index * stride + start + lane];
      }
      float rounded[lanes];
      for (int lane = 0; lane < lanes; ++lane) rounded[lane] = totals[lane];
      convert_row(grad.at<T>() + start, rounded, min<int64_t>(lanes, width - start));
    }
  });
}

Plan plan(const NormBackwardCall& call, int threads) {
  const int64_t width = call.total.shape[1];
  return {call.total.shape[0] * (150 + 12.0 * width / lanes), scratch_bytes<Scratch>(call),
          threads * 2 * round_up(width, cache_line) * int64_t{sizeof(double)}};
}

void run(const NormBackwardCall& call, const Worker& worker) {
  Arena arena(worker.own);
  Scratch scratch(arena, call);
  scratch.norm.read_parameters();
  const int64_t summed = call.grad_bias ? 2 * scratch.padded : call.grad_weight ? scratch.padded : 0;
  double* all_sums = static_cast<double*>(worker.shared);
  double* sums = all_sums + worker.index * summed;
  fill_zeros(sums, summed);
  const Range rows = share(worker, call.total.shape[0]);
  for (int64_t first = rows.begin; first < rows.end; first += float_sum_rows) {
    fill_zeros(scratch.recent, summed);
    with_type(call.grad_out.dtype, [&]<class T>(T) {
      const auto differentiate =
          call.total.dtype == DType::float32 ? differentiate_row<float, T> : differentiate_row<T, T>;
      for (int64_t row = first; row < min(first + float_sum_rows, rows.end); ++row)
        differentiate(call, scratch, row);
    });
    for (int64_t index = 0; index < summed; ++index) sums[index] += scratch.recent[index];
  }
  barrier(worker);
  write_parameter(call.grad_weight, all_sums, summed, worker);
  write_parameter(call.grad_bias, all_sums + scratch.padded, summed, worker);
}

}  // namespace

extern constinit const Kernel<NormBackwardCall> norm_backward = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
