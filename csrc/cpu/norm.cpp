// Layer norm and RMS norm, with the residual add. A thread owns a run of rows. Each row is measured and then
// written, while the next is prefetched, so large inputs are bound by memory.
#include "cpu/norm.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

template <class T, class Residual>
void add_and_normalise(const NormCall& call, const RowNorm& norm, int64_t row) {
  const T* x = call.x.at<const T>(row);
  const Residual* residual = call.residual.at<const Residual>(row);
  Residual* total = call.total.at<Residual>(row);
  for_vectors(call.x.shape[1], [=](int64_t start, auto extent) FASTLM_LAMBDA {
    store(total + start, load(x + start, extent) + load(residual + start, extent), extent);
  });
  norm.apply(total, call.out.at<T>(row), next_row<T>(call.x, row));
}

Plan plan(const NormCall& call, int) {
  const int64_t width = call.x.shape[1];
  return {call.x.shape[0] * (100 + 6.0 * width / lanes), scratch_bytes<RowNorm>(call.options, width)};
}

void run(const NormCall& call, const Worker& worker) {
  Arena arena(worker.own);
  RowNorm norm(arena, call.options, call.x.shape[1]);
  norm.read_parameters();
  const Range rows = share(worker, call.x.shape[0]);
  with_type(call.x.dtype, [&]<class T>(T) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (!call.residual) {
        norm.apply(call.x.at<const T>(row), call.out.at<T>(row), next_row<T>(call.x, row));
      } else if (call.residual.dtype == DType::float32) {
        add_and_normalise<T, float>(call, norm, row);
      } else {
        add_and_normalise<T, T>(call, norm, row);
      }
    }
  });
}

}  // namespace

extern constinit const Kernel<NormCall> norm = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
