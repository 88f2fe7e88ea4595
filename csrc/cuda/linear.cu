// A linear layer on at most 16 rows ("tokens"), with its norm, bias, activation and residual.
//
// A block takes tiles of 16 weight rows, and its warps share out the depth. Weights go from global memory to
// the tensor cores and are read once, so memory bandwidth bounds it. A block asks L2 for the start of its
// first tiles before it waits for the kernel ahead, which keeps the memory busy between the many short
// kernels of a decode step.
#include "common/checks.h"
#include "cuda/norm.cuh"
#include "cuda/product.cuh"

namespace fastlm::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kSteps = 4;  // packs of each row that a lane has in flight
constexpr int kStepBytes = 16 * kMembers;
constexpr int kStagePadding = 64;  // bytes; puts the rows that a load touches in different banks

// Blocks on one multiprocessor, as their registers allow.
template <int kTokenTiles>
constexpr int kResidentBlocks = kTokenTiles == 1 ? 2 : 1;

struct LinearArguments {
  Tensor x, weight, out;
  LinearOptions options;
  int tiles;
  int warps_per_token;  // while normalising
};

template <int kTokens>
struct alignas(16) LinearMemory {
  MomentsScratch moments;
  float sums[2][kWarps][kTokens][kTileRows];  // two, so that a tile needs one barrier
  // The normalised tokens follow.
};

__device__ __forceinline__ float activate(float x, Activation activation) {
  switch (activation) {
    case Activation::silu:
      return x / (1 + expf(-x));
    case Activation::gelu:
      return 0.5f * x * erfcf(-0.7071067811865476f * x);
    case Activation::gelu_tanh:  // 1 + tanh(y) = 2 / (1 + exp(-2y))
      return x / (1 + expf(-1.5957691216057308f * (x + 0.044715f * x * x * x)));
    case Activation::relu:
      return x < 0 ? 0 : x;
    default:
      return x;
  }
}

// A gated tile is 8 rows of the gate above the same 8 of the up projection.
__device__ __forceinline__ int output_column(const LinearArguments& call, int tile, int row) {
  return call.options.gated ? tile * (kTileRows / 2) + row % (kTileRows / 2) : tile * kTileRows + row;
}

// Past the last output, the last one's row stands in, and its result is dropped.
__device__ __forceinline__ int weight_row(const LinearArguments& call, int tile, int row) {
  const int width = call.out.shape[1];
  return min(output_column(call, tile, row), width - 1) +
         (call.options.gated && row >= kTileRows / 2 ? width : 0);
}

// A 128-byte line a thread: 1 KB of each row of two tiles. More than that holds up the kernel ahead.
template <class T>
__device__ __forceinline__ void prefetch_weights(const LinearArguments& call) {
  constexpr int kLines = 8, kTiles = 2;
  const int tile = blockIdx.x + threadIdx.x / (kTileRows * kLines) * gridDim.x;
  const int column = threadIdx.x % kLines * 128 / sizeof(T);
  if (threadIdx.x < kTiles * kTileRows * kLines && tile < call.tiles && column < call.x.shape[1]) {
    prefetch_line(call.weight.at<T>(weight_row(call, tile, threadIdx.x / kLines % kTileRows)) + column);
  }
  if (const Tensor& scales = call.options.norm.weight; scales && blockIdx.x == 0 && threadIdx.x == 0) {
    prefetch(scales.data, scales.shape[0] * size_of(scales.dtype));
  }
}

template <class T>
__device__ __forceinline__ void stage_normalised(const LinearArguments& call, T* staged, int stride,
                                                 MomentsScratch& scratch) {
  const int depth = call.x.shape[1];
  const int team = call.warps_per_token * kWarp;
  const int token = threadIdx.x / team;
  const auto for_each_pack = [&](auto visit) {
    if (token >= call.x.shape[0]) return;
#pragma unroll 4
    for (int column = threadIdx.x % team * kPackSize<T>; column < depth; column += team * kPackSize<T>) {
      visit(Pack<T>::load(call.x.at<T>(token) + column), column);
    }
  };
  const auto for_each_value = [&](auto visit) {
    for_each_pack([&](const Pack<T>& pack, int) {
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i) visit(pack[i]);
    });
  };
  const Moments moments =
      row_moments(for_each_value, depth, call.warps_per_token, call.options.norm, scratch);
  for_each_pack([&](const Pack<T>& pack, int column) {
    normalise<T>(pack, column, moments, call.options.norm).store(staged + token * stride + column);
  });
  __syncthreads();
}

// This warp's share of one tile's products. Past the last token, the last one stands in.
template <class T, int kTokenTiles>
__device__ __forceinline__ void multiply_tile(const LinearArguments& call, int tile, const T* x,
                                              int64_t stride, float (&sums)[kTokenTiles][4]) {
  constexpr int kStep = kStepBytes / sizeof(T);
  const int depth = call.x.shape[1];
  const int last_token = call.x.shape[0] - 1;
  const T* upper_row = call.weight.at<T>(weight_row(call, tile, group_index()));
  const T* lower_row = call.weight.at<T>(weight_row(call, tile, group_index() + kTileRows / 2));
  // With one token every lane holds the right input already, which spares float32 its slow product.
  const bool lanes_add_alone = std::is_same_v<T, float> && kTokenTiles == 1 && last_token == 0;
  const auto multiply = [&]<int kCount>(int column) {
    Pack<T> upper[kCount], lower[kCount];
#pragma unroll
    for (int step = 0; step < kCount; ++step) {
      upper[step] = Pack<T>::load_once(upper_row + column + step * kStep);
      lower[step] = Pack<T>::load_once(lower_row + column + step * kStep);
    }
#pragma unroll
    for (int part = 0; part < kTokenTiles; ++part) {
      const T* inputs = x + min(part * kTileColumns + group_index(), last_token) * stride + column;
#pragma unroll
      for (int step = 0; step < kCount; ++step) {
        const Pack<T> input = Pack<T>::load(inputs + step * kStep);
        if (lanes_add_alone) {
#pragma unroll
          for (int i = 0; i < kPackSize<T>; ++i) {
            sums[part][0] += upper[step][i] * input[i];
            sums[part][2] += lower[step][i] * input[i];
          }
        } else {
          add_product(sums[part], upper[step], lower[step], input);
        }
      }
    }
  };
  const int runs_end = depth - depth % (kSteps * kStep);
  const int own = member_index() * kPackSize<T>, warp = warp_uniform(warp_index());
#pragma unroll 1
  for (int first = warp * kSteps * kStep; first < runs_end; first += kWarps * kSteps * kStep) {
    multiply.template operator()<kSteps>(first + own);
  }
  // The last warps, which have the fewest runs, take a step each of what is left.
  const int rest = runs_end + (kWarps - 1 - warp) * kStep;
  if (rest < depth) multiply.template operator()<1>(rest + own);
  if (lanes_add_alone) {
    sums[0][0] = warp_sum<kMembers>(sums[0][0]);
    sums[0][2] = warp_sum<kMembers>(sums[0][2]);
  }
}

template <class T, int kTokenTiles>
__global__ void __launch_bounds__(kWarps* kWarp, kResidentBlocks<kTokenTiles>)
    linear_kernel(const __grid_constant__ LinearArguments call) {
  const LinearOptions& options = call.options;
  auto& memory = shared_memory<LinearMemory<kTokenTiles * kTileColumns>>();
  prefetch_weights<T>(call);
  await_inputs(call);
  admit_next_kernel();

  const T* x = call.x.at<T>();
  int64_t stride = call.x.stride[0];
  if (options.has_norm) {
    T* staged = reinterpret_cast<T*>(&memory + 1);
    stride = call.x.shape[1] + kStagePadding / sizeof(T);
    stage_normalised(call, staged, stride, memory.moments);
    x = staged;
  }

  // Once the warps' sums are in shared memory, a thread finishes one output of one token.
  const int token = threadIdx.x / kTileRows;
  const int row = threadIdx.x % kTileRows;
  for (int tile = blockIdx.x, turn = 0; tile < call.tiles; tile += gridDim.x, turn ^= 1) {
    const int column = output_column(call, tile, row);
    const bool finishes =
        token < call.x.shape[0] && column < call.out.shape[1] && (!options.gated || row < kTileRows / 2);
    const T residual = finishes && options.residual ? options.residual.at<T>(token)[column] : T{};

    float sums[kTokenTiles][4] = {};
    multiply_tile(call, tile, x, stride, sums);
#pragma unroll
    for (int index = 0; index < 4 * kTokenTiles; ++index) {
      const int sum_token = index / 4 * kTileColumns + 2 * member_index() + index % 2;
      const int sum_row = group_index() + index / 2 % 2 * kTileRows / 2;
      memory.sums[turn][warp_index()][sum_token][sum_row] = sums[index / 4][index % 4];
    }
    __syncthreads();
    if (!finishes) continue;
    const auto product = [&](int tile_row) {
      float sum =
          options.bias ? static_cast<float>(options.bias.at<T>()[weight_row(call, tile, tile_row)]) : 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += memory.sums[turn][warp][token][tile_row];
      return sum;
    };
    float result = activate(product(row), options.activation);
    if (options.gated) result *= product(row + kTileRows / 2);
    call.out.at<T>(token)[column] = static_cast<T>(result + static_cast<float>(residual));
  }
}

template <class T, int kTokenTiles>
void launch_linear(LinearArguments call, Stream stream) {
  const Gpu& gpu = gpu_of(stream);
  const int tokens = call.x.shape[0];
  const int64_t row_bytes = call.x.shape[1] * sizeof(T);
  size_t shared_bytes = sizeof(LinearMemory<kTokenTiles * kTileColumns>);
  if (call.options.has_norm) shared_bytes += tokens * (row_bytes + kStagePadding);
  decline_unless(shared_bytes <= gpu.shared_limit, "the normalised rows do not fit in shared memory");

  call.tiles = ceil_div(call.weight.shape[0], kTileRows);
  call.warps_per_token = kWarps;
  while (call.warps_per_token * tokens > kWarps) call.warps_per_token /= 2;
  const int blocks = std::min(call.tiles, kResidentBlocks<kTokenTiles> * gpu.multiprocessors);
  launch(linear_kernel<T, kTokenTiles>, {dim3(blocks), dim3(kWarps * kWarp), shared_bytes}, stream, call);
}

}  // namespace

void linear(const Tensor& x, const Tensor& weight, const Tensor& out, const LinearOptions& options,
            Stream stream) {
  check_linear(x, out, options);
  require(weight.is(x.dtype, {(options.gated ? 2 : 1) * out.shape[1], x.shape[1]}),
          "weight must be [out features, in features] in x's dtype");
  decline_unless(x.shape[0] <= 2 * kTileColumns, "cuBLAS is faster on more than 16 rows");
  decline_unless(weight.shape[0] < 1 << 28 && weight.shape[1] < 1 << 28, "the weight is too large");
  decline_unless(x.shape[1] * size_of(x.dtype) % kStepBytes == 0, "rows must be a multiple of 64 bytes long");
  for (const Tensor* tensor : {&x, &weight, &options.norm.weight, &options.norm.bias}) {
    decline_unless(is_packed(*tensor), "rows must be aligned to 16 bytes");
  }
  const LinearArguments call = {x, weight, out, options};
  with_type(x.dtype, [&]<class T>(T) {
    x.shape[0] <= kTileColumns ? launch_linear<T, 1>(call, stream) : launch_linear<T, 2>(call, stream);
  });
}

}  // namespace fastlm::cuda
