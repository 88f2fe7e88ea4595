// A small kernel with faults that can be switched on, to show that the emulator finds each kind.
#include <cstdio>
#include <vector>

#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"

using namespace fastlm::cuda;

namespace {

constexpr int kThreads = 64;

struct Arguments {
  const float* x;
  float* out;
  std::string_view fault;
};

// Each thread gives the sum of the other warp's packs' first elements.
void kernel(const Arguments call) {
  if (call.fault != "no_await") await_inputs(call);
  auto& sums = shared_memory<float[2]>();
  if (call.fault == "early_return" && threadIdx.x == 3) return;
  const float sum = warp_sum(Pack<float>::load(call.x + 4 * threadIdx.x + (call.fault == "misaligned"))[0]);
  (&sums[0])[warp_index() + (call.fault == "shared_overrun")] = sum;
  if (call.fault != "no_barrier") __syncthreads();
  call.out[threadIdx.x + (call.fault == "global_overrun")] = sums[1 - warp_index()];
}

}  // namespace

int main(int, char** arguments) {
  const std::vector<float> x(4 * kThreads + 1, 1.0f);
  std::vector<float> out(kThreads);
  launch(kernel, {dim3(1), dim3(kThreads), 2 * sizeof(float)}, {},
         Arguments{x.data(), out.data(), arguments[1]});
  const bool right = std::ranges::all_of(out, [](float sum) { return sum == kWarp; });
  fputs(right ? "right" : "wrong result", stderr);
  return !right;
}
