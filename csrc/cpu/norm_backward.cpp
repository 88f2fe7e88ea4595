// The gradients of layer norm and RMS norm. A thread owns a run of rows, measures each again while it is in
// the cache, and keeps its own sums of the parameters' gradients, which are added up in order at the end.
#include "cpu/norm.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// So many rows are summed in float32 and their sums in float64, so that error does not grow with the rows.
constexpr int64_t float_sum_rows = 64;

// One worker's sums: of the weight's gradient, and `padded` further on of the bias's.
struct Sums {
  int64_t padded, count;
  float* recent;
  double* earlier;  // null if no worker has more than one run of rows

  Sums(Arena& arena, const NormBackwardCall& call, int threads)
      : padded(round_up(call.total.shape[1], cache_line)),
        count(call.grad_bias     ? 2 * padded
              : call.grad_weight ? padded
                                 : 0),
        recent(arena.take<float>(count)),
        earlier(call.total.shape[0] > threads * float_sum_rows ? arena.take<double>(count) : nullptr) {}

  static Sums of(const NormBackwardCall& call, const Worker& worker, int index) {
    Arena arena(static_cast<char*>(worker.shared) + index * scratch_bytes<Sums>(call, 1));
    return {arena, call, worker.count};
  }
};

template <class Total, class T>
void differentiate_row(const NormBackwardCall& call, const RowNorm& norm, const Sums& parameters,
                       int64_t row) {
  const int64_t width = call.total.shape[1];
  const Total* x = call.total.at<const Total>(row);
  const T* grad_out = call.grad_out.at<const T>(row);
  const Total* grad_total = call.grad_total.at<const Total>(row);
  Total* grad_input = call.grad_input.at<Total>(row);
  const float* weight = norm.weight();
  float* weight_sums = call.grad_weight ? parameters.recent : nullptr;
  float* bias_sums = call.grad_bias ? parameters.recent + parameters.padded : nullptr;
  const RowNorm::Scaling normalised = norm.scaling(x, grad_out);

  double sum = 0, along = 0;  // of the normalised row's gradient, alone and times that row
  for (int64_t first = 0; first < width; first += float_sum_length) {
    Floats sums = {}, products = {};
    const auto add = [&, normalised](int64_t offset, auto extent) FASTLM_LAMBDA {
      const int64_t start = first + offset;
      __builtin_prefetch(grad_input + start);
      const Floats y = fill_rest(normalised(load(x + start, extent)), extent, 0);
      const Floats grad = load(grad_out + start, extent);
      const Floats scaled = weight ? grad * load(weight + start, extent) : grad;
      const Floats bias_sum = bias_sums ? grad + load(bias_sums + start) : grad;
      if (weight_sums) store(weight_sums + start, fma(grad, y, load(weight_sums + start)));
      if (bias_sums) store(bias_sums + start, bias_sum);
      sums += scaled;
      products += scaled * y;
    };
    for_vectors(min(float_sum_length, width - first), add);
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

template <class Total, class T>
void differentiate_rows(const NormBackwardCall& call, const RowNorm& norm, const Sums& sums, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    if (row > rows.begin && (row - rows.begin) % float_sum_rows == 0) {
      for (int64_t index = 0; index < sums.count; ++index) sums.earlier[index] += sums.recent[index];
      fill_zeros(sums.recent, sums.count);
    }
    differentiate_row<Total, T>(call, norm, sums, row);
  }
}

// Adds up the workers' sums from `offset` on, a piece that stays in the cache at a time.
void write_parameter(const NormBackwardCall& call, const Worker& worker, const Tensor& grad, int64_t offset) {
  constexpr int piece = 256;
  const Range pieces = share(worker, divide_up(grad.shape[0], piece));
  for (int64_t start = pieces.begin * piece; start < pieces.end * piece; start += piece) {
    const int count = min<int64_t>(piece, grad.shape[0] - start);
    double totals[piece] = {};
    for (int index = 0; index < worker.count; ++index) {
      const Sums sums = Sums::of(call, worker, index);
      for (int column = 0; column < count; ++column) totals[column] += sums.recent[offset + start + column];
      for (int column = 0; sums.earlier && column < count; ++column)
        totals[column] += sums.earlier[offset + start + column];
    }
    float rounded[piece];
    for (int column = 0; column < piece; ++column) rounded[column] = totals[column];
    with_type(grad.dtype, [&]<class T>(T) { convert_row(grad.at<T>() + start, rounded, count); });
  }
}

Plan plan(const NormBackwardCall& call, int threads) {
  const int64_t width = call.total.shape[1];
  return {call.total.shape[0] * (150 + 12.0 * width / lanes), scratch_bytes<RowNorm>(call.options, width),
          threads * scratch_bytes<Sums>(call, 1)};
}

void run(const NormBackwardCall& call, const Worker& worker) {
  Arena arena(worker.own);
  RowNorm norm(arena, call.options, call.total.shape[1]);
  norm.read_parameters();
  const Sums sums = Sums::of(call, worker, worker.index);
  fill_zeros(sums.recent, sums.count);
  if (sums.earlier) fill_zeros(sums.earlier, sums.count);
  const Range rows = share(worker, call.total.shape[0]);
  with_type(call.grad_out.dtype, [&]<class T>(T) {
    if (call.total.dtype == DType::float32) return differentiate_rows<float, T>(call, norm, sums, rows);
    differentiate_rows<T, T>(call, norm, sums, rows);
  });
  barrier(worker);
  write_parameter(call, worker, call.grad_weight, 0);
  write_parameter(call, worker, call.grad_bias, sums.padded);
}

}  // namespace

extern constinit const Kernel<NormBackwardCall> norm_backward = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
