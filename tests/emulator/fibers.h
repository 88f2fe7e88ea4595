// Runs a CUDA grid on one CPU thread: clusters in turn, and every thread of a cluster as a fiber.
#pragma once

#include <functional>

#include "cuda/launch.h"

namespace emulator {

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

struct alignas(16) LaneSlot {
  char bytes[48];
};

// Throws if the launch is one that CUDA refuses, if threads wait for others that never come, or on `fail`.
void run(const fastlm::cuda::Grid& grid, const std::function<void()>& kernel);

void fail(const char* reason);
void note_await();
void* shared_memory();
const void* peer_address(const void* local, int rank);
void block_barrier();
void barrier_arrive(int barrier, int threads);
void barrier_wait(int barrier, int threads);
void sleep(const void* until_woken_for);
void wake(const void* sleepers_for);
void cluster_arrive();
void cluster_wait();
const LaneSlot* warp_exchange(const void* value, size_t size);

}  // namespace emulator
