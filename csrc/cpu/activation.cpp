// activation(gate), times up if there is one, and its gradients. A thread owns a run of row pieces; bound by
// memory once the rows outgrow the cache.
#include <initializer_list>

#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t piece_width = 4096;  // so that threads can share one very wide row

Plan plan(const GatedActivationCall& call, int) {
  return {16.0 * call.out.shape[0] * call.out.shape[1] / lanes};
}

// Rows that follow each other without a gap are one long row, whose vectors are all full.
bool is_one_row(const GatedActivationCall& call) {
  for (const Tensor* tensor : {&call.gate, &call.up, &call.out, &call.grad_out, &call.grad_up}) {
    if (*tensor && tensor->stride[0] != call.out.shape[1]) return false;
  }
  return true;
}

void run(const GatedActivationCall& call, const Worker& worker) {
  if (!call.out.shape[0]) return;
  const int64_t rows = is_one_row(call) ? 1 : call.out.shape[0];
  const int64_t width = call.out.shape[0] / rows * call.out.shape[1];
  const int64_t pieces_a_row = divide_up(width, piece_width);
  const Range pieces = share(worker, rows * pieces_a_row);
  const Activation activation = call.activation;
  with_type(call.out.dtype, [&]<class T>(T) {
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const int64_t row = piece / pieces_a_row;
      const int64_t column = piece % pieces_a_row * piece_width;
      const T* gate = call.gate.at<const T>(row) + column;
      const T* up = call.up ? call.up.at<const T>(row) + column : nullptr;
      T* out = call.out.at<T>(row) + column;
      const int64_t count = min(piece_width, width - column);
      if (!call.grad_out) {
        for_vectors(count, [=](int64_t start, auto extent) FASTLM_LAMBDA {
          const Floats activated = activate<is_coarse<T>>(activation, load(gate + start, extent));
          store(out + start, up ? activated * load(up + start, extent) : activated, extent);
        });
        continue;
      }
      const T* grad_out = call.grad_out.at<const T>(row) + column;
      T* grad_up = up ? call.grad_up.at<T>(row) + column : nullptr;
      for_vectors(count, [=](int64_t start, auto extent) FASTLM_LAMBDA {
        const Activated activated = activate_with_slope<is_coarse<T>>(activation, load(gate + start, extent));
        const Floats grad = load(grad_out + start, extent);
        store(out + start, (up ? grad * load(up + start, extent) : grad) * activated.slope, extent);
        if (up) store(grad_up + start, grad * activated.value, extent);
      });
    }
  });
}

}  // namespace

extern constinit const Kernel<GatedActivationCall> gated_activation = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
