// What a launcher knows of the GPU, and what it asks of it.
#pragma once

#include <vector_types.h>

#include "cuda/kernels.h"

namespace fastlm::cuda {

constexpr int kMaxThreads = 1024;  // in a block
constexpr int kMaxCluster = 8;     // blocks; the most that every card with clusters allows

struct Gpu {
  int multiprocessors;
  size_t shared_limit;  // bytes a block
  // From sm_90 on, blocks form clusters that read each other's shared memory, and a kernel may start while
  // the one before it ends.
  bool has_clusters;
  bool is_hopper;  // hopper.cuh's instructions exist on sm_90 alone

  int max_cluster() const { return has_clusters ? kMaxCluster : 1; }
};

// Declines the call if this build has no code for the device.
const Gpu& gpu_of(Stream stream);

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 1;  // along x
};

template <class Count>
FASTLM_INLINE constexpr Count ceil_div(Count count, int64_t step) {
  return (count + static_cast<Count>(step) - 1) / static_cast<Count>(step);
}

template <class Count>
FASTLM_INLINE constexpr Count round_up(Count count, int64_t step) {
  return ceil_div(count, step) * static_cast<Count>(step);
}

}  // namespace fastlm::cuda
