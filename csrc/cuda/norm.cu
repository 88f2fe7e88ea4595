// Layer norm and RMS norm, with the residual add.
//
// A block, or one warp if the row is narrow, owns a row and keeps it in registers, so each element is read
// once and written once. Memory bandwidth bounds it.
#include "common/checks.h"
#include "cuda/norm.cuh"

namespace fastlm::cuda {
namespace {

constexpr int kNarrowRowsPerBlock = 4;

struct NormArguments {
  Tensor x, residual, out, total;
  NormOptions options;
};

// Total is the residual's type, or T where there is none. A thread owns kPacks packs of the row.
template <class T, class Total, int kPacks>
__global__ void __launch_bounds__(kMaxThreads) norm_kernel(const __grid_constant__ NormArguments call) {
  constexpr int kSize = kPackSize<T>;
  using Totals = Pack<Total, kSize>;
  await_inputs(call);
  admit_next_kernel();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= call.x.shape[0]) return;
  const int width = call.x.shape[1];
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = (pack * blockDim.x + threadIdx.x) * kSize;
      if (column < width) visit(pack, column);
    }
  };

  // All loads are issued before the first is used.
  Pack<T> inputs[kPacks] = {};
  Totals totals[kPacks] = {};
  for_each_pack([&](int pack, int column) { inputs[pack] = Pack<T>::load(call.x.at<T>(row) + column); });
  if (call.residual) {
    const Total* residual = call.residual.at<Total>(row);
    for_each_pack([&](int pack, int column) { totals[pack] = Totals::load(residual + column); });
    for_each_pack([&](int pack, int column) {
      totals[pack] = Totals::of([&](int i) { return inputs[pack][i] + totals[pack][i]; });
      totals[pack].store(call.total.at<Total>(row) + column);
    });
  } else if constexpr (std::is_same_v<T, Total>) {
    for_each_pack([&](int pack, int) { totals[pack] = inputs[pack]; });
  }

  const auto for_each_value = [&](auto visit) {
    for_each_pack([&](int pack, int) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) visit(totals[pack][i]);
    });
  };
  const Moments moments =
      row_moments(for_each_value, width, warp_count(), call.options, shared_memory<MomentsScratch>());
  for_each_pack([&](int pack, int column) {
    normalise<T>(totals[pack], column, moments, call.options).store(call.out.at<T>(row) + column);
  });
}

template <class T, class Total>
void launch_norm(const NormArguments& call, Stream stream) {
  const int64_t rows = call.x.shape[0];
  const int64_t packs = call.x.shape[1] / kPackSize<T>;
  decline_unless(packs <= 4 * kMaxThreads && rows < 1 << 30, "the rows are too wide or too many");
  // A few rows are done soonest by many threads; many rows need several loads in flight from each.
  const bool spread = rows <= gpu_of(stream).multiprocessors && packs <= kMaxThreads;
  const int per_thread = spread ? 1 : 4;
  const unsigned threads = round_up(ceil_div(packs, per_thread), kWarp);
  const unsigned rows_per_block = threads == kWarp ? kNarrowRowsPerBlock : 1;
  const Grid grid = {dim3(ceil_div(rows, rows_per_block)), dim3(threads, rows_per_block),
                     sizeof(MomentsScratch)};
  launch(spread ? norm_kernel<T, Total, 1> : norm_kernel<T, Total, 4>, grid, stream, call);
}

}  // namespace

void norm(const Tensor& x, const Tensor& residual, const Tensor& out, const Tensor& total,
          const NormOptions& options, Stream stream) {
  check_norm(x, residual, out, total, options);
  for (const Tensor* tensor : {&x, &residual, &out, &total, &options.weight, &options.bias}) {
    decline_unless(is_packed(*tensor), "rows must be aligned to 16 bytes, and a multiple of that long");
  }
  const NormArguments call = {x, residual, out, total, options};
  with_type(x.dtype, [&]<class T>(T) {
    residual.dtype == DType::float32 ? launch_norm<T, float>(call, stream) : launch_norm<T, T>(call, stream);
  });
}

}  // namespace fastlm::cuda
