// A fiber runs until it must wait, and a warp runs ahead as far as it can before the next one starts, so a
// missing barrier shows as a read of shared memory that still holds its poison. Also stands in for
// platform.cu.
//
// This file is built without sanitizers or fortification, which both object to jumps between stacks.
#include "fibers.h"

#include <ucontext.h>

#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

namespace emulator {

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace {

constexpr size_t kStackBytes = 128 * 1024;
const fastlm::cuda::Gpu kGpu = {
    .multiprocessors = 8, .shared_limit = 227 * 1024, .has_clusters = true, .is_hopper = true};

struct Fiber;

struct Barrier {
  int arrived = 0;
  int generation = 0;
  std::vector<Fiber*> waiting;
};

struct Warp {
  Barrier barrier;
  LaneSlot slots[2][32];  // two, so that an exchange needs one barrier
};

struct Block {
  uint3 index;
  std::array<Barrier, 16> barriers;
  std::vector<Warp> warps;
  std::vector<char> shared;
  int running;
};

struct Fiber {
  void* resume[5];
  Block* block;
  int thread;
  int cluster_generation;
  bool awaited;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

std::vector<std::unique_ptr<Fiber>> pool;
std::vector<Fiber*> ready;
std::vector<Block> cluster;
Barrier cluster_barrier;
std::map<const void*, Barrier> sleepers;
Fiber* current;
void* scheduler[5];
const std::function<void()>* kernel;
const char* failure;

int block_threads() {
  return blockDim.x * blockDim.y;
}

__attribute__((noipa)) void jump(void** to) {
  __builtin_longjmp(to, 1);
}

__attribute__((noipa)) void switch_stack(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void fiber_main() {
  while (true) {
    switch_stack(current->resume, scheduler);
    (*kernel)();
    if (!current->awaited) fail("a thread never called await_inputs");
    --current->block->running;
  }
}

// A function of its own, or the compiler would take it for a library call that no jump comes back from.
__attribute__((noipa)) void enter(const ucontext_t& context) {
  setcontext(&context);
}

__attribute__((noipa)) void add_fiber() {
  current = pool.emplace_back(new Fiber).get();
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = current->stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) enter(context);
}

// Returns the generation to wait for.
int arrive(Barrier& barrier, int expected) {
  const int generation = barrier.generation;
  if (++barrier.arrived == expected) {
    barrier.arrived = 0;
    ++barrier.generation;
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  return generation;
}

void wait(Barrier& barrier, int generation) {
  if (barrier.generation != generation) return;
  barrier.waiting.push_back(current);
  switch_stack(current->resume, scheduler);
}

void run_cluster(const fastlm::cuda::Grid& grid, uint3 first) {
  cluster_barrier = {};
  sleepers.clear();
  cluster.clear();
  cluster.resize(grid.cluster);
  for (unsigned rank = 0; rank < cluster.size(); ++rank) {
    cluster[rank] = {{first.x + rank, first.y, 0},
                     {},
                     std::vector<Warp>(block_threads() / 32),
                     std::vector<char>(grid.shared_bytes, '\xFF'),
                     block_threads()};
    for (int thread = 0; thread < block_threads(); ++thread) {
      Fiber* fiber = ready.emplace_back(pool[rank * block_threads() + thread].get());
      fiber->block = &cluster[rank];
      fiber->thread = thread;
      fiber->awaited = false;
    }
  }
  while (!ready.empty()) {
    current = ready.back();
    ready.pop_back();
    threadIdx = {current->thread % blockDim.x, current->thread / blockDim.x, 0};
    blockIdx = current->block->index;
    switch_stack(scheduler, current->resume);
  }
  for (const Block& block : cluster) {
    if (block.running) fail("threads wait at a barrier or shuffle that others never reach");
  }
}

}  // namespace

void run(const fastlm::cuda::Grid& grid, const std::function<void()>& body) {
  blockDim = grid.threads;
  gridDim = grid.blocks;
  if (blockDim.x % 32 || block_threads() < 32 || block_threads() > 1024 || gridDim.x < 1 || gridDim.y < 1 ||
      gridDim.y > 65535 || grid.cluster > kGpu.max_cluster() || gridDim.x % grid.cluster ||
      grid.shared_bytes > kGpu.shared_limit) {
    throw std::runtime_error("emulated CUDA: the launch is outside the card's limits");
  }
  while (pool.size() < size_t(grid.cluster) * block_threads()) add_fiber();
  kernel = &body;
  failure = nullptr;
  for (unsigned y = 0; y < gridDim.y && !failure; ++y) {
    for (unsigned x = 0; x < gridDim.x && !failure; x += grid.cluster) run_cluster(grid, {x, y, 0});
  }
  if (!failure) return;
  pool.clear();  // some fibers may be stuck in the kernel
  throw std::runtime_error(std::string("emulated CUDA: ") + failure);
}

void fail(const char* reason) {
  if (!failure) failure = reason;
}

void note_await() {
  current->awaited = true;
}

void* shared_memory() {
  return current->block->shared.data();
}

const void* peer_address(const void* local, int rank) {
  if (!cluster.at(rank).running) fail("a block read the shared memory of one that had ended");
  return cluster[rank].shared.data() + (static_cast<const char*>(local) - current->block->shared.data());
}

void block_barrier() {
  barrier_wait(0, block_threads());
}

void barrier_arrive(int barrier, int threads) {
  arrive(current->block->barriers.at(barrier), threads);
}

void barrier_wait(int barrier, int threads) {
  wait(current->block->barriers.at(barrier), arrive(current->block->barriers.at(barrier), threads));
}

void sleep(const void* until_woken_for) {
  wait(sleepers[until_woken_for], sleepers[until_woken_for].generation);
}

void wake(const void* sleepers_for) {
  arrive(sleepers[sleepers_for], 1);
}

void cluster_arrive() {
  current->cluster_generation = arrive(cluster_barrier, cluster.size() * block_threads());
}

void cluster_wait() {
  wait(cluster_barrier, current->cluster_generation);
}

const LaneSlot* warp_exchange(const void* value, size_t size) {
  Warp& warp = current->block->warps[current->thread / 32];
  LaneSlot* slots = warp.slots[warp.barrier.generation % 2];
  memcpy(slots[current->thread % 32].bytes, value, size);
  wait(warp.barrier, arrive(warp.barrier, 32));
  return slots;
}

}  // namespace emulator

namespace fastlm::cuda {

const bool kOnGpu = false;
const int kRuntimeVersion = 0;

std::string driver_problem() {
  return "";
}

const Gpu& gpu_of(Stream) {
  return emulator::kGpu;
}

}  // namespace fastlm::cuda
