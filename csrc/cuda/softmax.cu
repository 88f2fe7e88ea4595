// Softmax and log-softmax with a temperature.
//
// A row stays in the registers of one warp, one block or, if it is as wide as a vocabulary, a cluster of
// blocks, so each element is read once and written once. Memory bandwidth bounds it.
#include "common/checks.h"
#include "cuda/normaliser.cuh"
#include "cuda/softmax.cuh"

namespace fastlm::cuda {
namespace {

constexpr int kNarrowRowsPerBlock = 4;
// A block that holds a wide row loads nothing for most of its life, so it asks L2 for a row this far on.
constexpr int64_t kBytesAhead = 4 << 20;

struct SoftmaxArguments {
  Tensor x, out;
  FloatPerRow temperature;
  bool log;
  int cluster;
  int rows_ahead;
};

// Stores this thread's packs. `out` need not share the row's alignment.
template <class T, int kPacks>
__device__ __forceinline__ void store_row(const LogitRow<T>& row, const Pack<T> (&packs)[kPacks], int first,
                                          T* out) {
  const bool aligned = (reinterpret_cast<uintptr_t>(out) - reinterpret_cast<uintptr_t>(row.start)) % 16 == 0;
#pragma unroll
  for (int index = 0; index < kPacks; ++index) {
    const int pack = first + index * blockDim.x;
    const int column = row.column(pack);
    if (aligned && row.holds_pack(pack)) {
      packs[index].store(out + column);
    } else if (column < row.width) {
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) {
        if (row.holds(column + i)) out[column + i] = packs[index].element(i);
      }
    }
  }
}

template <class T, int kPacks>
__global__ void __launch_bounds__(kMaxThreads) softmax_kernel(const __grid_constant__ SoftmaxArguments call) {
  await_inputs(call);
  admit_next_kernel();
  const int row_index = blockIdx.x / call.cluster * blockDim.y + threadIdx.y;
  if (row_index >= call.x.shape[0]) return;
  const LogitRow<T> row(call.x, row_index);
  const int first = blockIdx.x % call.cluster * blockDim.x * kPacks + threadIdx.x;
  Pack<T> packs[kPacks];
  row.load(packs, first, blockDim.x, row.packs());
  if (call.rows_ahead && threadIdx.x == 0 && row_index + call.rows_ahead < call.x.shape[0]) {
    const LogitRow<T> later(call.x, row_index + call.rows_ahead);
    const int count = min(later.packs() - 2 - first, int(blockDim.x * kPacks));
    if (count > 0) prefetch(later.start + later.column(first + 1), 16 * count);
  }

  const float temperature = call.temperature[row_index];
  const float rate = over_temperature(kLog2E, temperature);
  Normaliser<float> total;
  total.add(packs, rate);
  total.merge_row(rate, call.cluster, shared_memory<Normaliser<float>::Scratch>());
  if (call.cluster > 1) cluster_release();
  if (!(temperature >= 0)) total.sum = NAN;

  // The exponentials are taken again: keeping them would halve the bytes that the registers can hold.
  const auto replace = [&](auto result) {
#pragma unroll
    for (Pack<T>& pack : packs) {
      for (uint32_t& word : pack.words) forget_origin(word);
      pack = Pack<T>::of([&](int i) { return result(pack[i]); });
    }
  };
  if (call.log) {
    const float slope = over_temperature(1, temperature);
    const float log_sum = logf(total.sum);
    replace([&](float x) { return (x - total.max) * slope - log_sum; });
  } else {
    const float inverse_sum = 1 / total.sum;
    replace([&](float x) { return total.weight(x, rate) * inverse_sum; });
  }
  store_row(row, packs, first, call.out.at<T>(row_index));
  if (call.cluster > 1) cluster_wait();
}

template <class T>
void launch_softmax(SoftmaxArguments call, Stream stream) {
  const Gpu& gpu = gpu_of(stream);
  const int64_t rows = call.x.shape[0];
  const int64_t packs = ceil_div(call.x.shape[1], kPackSize<T>) + !is_packed(call.x);
  // A few rows are done soonest by many threads. Many wide rows do best with full registers and small blocks.
  const bool spread =
      rows * gpu.max_cluster() <= gpu.multiprocessors && packs <= 2 * kMaxThreads * gpu.max_cluster();
  const int per_thread = spread ? 2 : packs <= 1024 ? 4 : 8;
  const int wanted_threads = spread || packs <= 2048 ? 512 : 128;
  call.cluster = std::min<int64_t>(ceil_div(packs, per_thread * wanted_threads), gpu.max_cluster());
  const int64_t threads = round_up(ceil_div(packs, per_thread * call.cluster), kWarp);
  decline_unless(threads <= kMaxThreads && rows < 1 << 27, "the rows are too wide or too many");
  call.rows_ahead = per_thread == 8 ? ceil_div(kBytesAhead / 16, packs) : 0;
  const unsigned rows_per_block = threads == kWarp ? kNarrowRowsPerBlock : 1;
  const Grid grid = {dim3(ceil_div(rows, rows_per_block) * call.cluster), dim3(threads, rows_per_block),
                     sizeof(Normaliser<float>::Scratch), call.cluster};
  launch(per_thread == 2   ? softmax_kernel<T, 2>
         : per_thread == 4 ? softmax_kernel<T, 4>
                           : softmax_kernel<T, 8>,
         grid, stream, call);
}

}  // namespace

void softmax(const Tensor& x, const Tensor& out, const FloatPerRow& temperature, bool log, Stream stream) {
  check_softmax(x, out, temperature);
  with_type(x.dtype, [&]<class T>(T) { launch_softmax<T>({x, out, temperature, log, 1, 0}, stream); });
}

}  // namespace fastlm::cuda
