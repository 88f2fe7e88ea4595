// Attention for many queries on Hopper, forward only: causal, windowed, padded or packed, in half precision.
//
// A block stays on its multiprocessor and takes jobs until none are left. One warp feeds it tiles
// (tiled_attention_feed.cuh), and each warpgroup owns 64 of a job's queries. The tensor cores bound it, so
// the exponentials hide behind them twice: a warpgroup takes the softmax of one tile while its own product
// with the last tile's values runs, and the warpgroups take turns to start their products.
#include "common/checks.h"
#include "cuda/normaliser.cuh"
#include "cuda/product.cuh"
#include "cuda/tiled_attention_feed.cuh"

namespace fastlm::cuda {
namespace {

constexpr int64_t kSectionBytes = 16 << 20;  // of keys and values; a third of L2

// Each lane follows the two rows that product.cuh calls upper (0) and lower (1).
template <class T, int kWidth>
struct Warpgroup {
  using Memory = TiledMemory<T, kWidth>;
  static constexpr int kDepth = 16;        // of one product
  static constexpr int kTurnBarriers = 1;  // the first of them; each warpgroup has one
  const TiledArguments& call;
  Memory& memory;
  const int group;
  const int warp_row = group * kGroupRows + warp_index() % 4 * kTileRows;
  const float rate = call.options.scale * kLog2E;
  int jobs_used = 0, tiles_used = 0;
  int warp_position;

  float scores[kTileKeys / 2];
  uint32_t weights[kTileKeys / kDepth][4];
  float outputs[kWidth / 2];
  Normaliser<float> totals[2];
  float shrink[2];
  float offsets[2];  // a weight is 2**(score * rate - offset)
  bool raised;       // the last tile changed the maxima
  bool huge;         // a maximum is too large for an offset, so the scores lose it first

  template <class Label>
  static __device__ __forceinline__ void free(Slot<Label>& slot) {
    __syncwarp();
    if (lane_index() == 0) slot.freed.arrive();
  }

  __device__ __forceinline__ void take_turn() const {
    barrier_wait(kTurnBarriers + group, 2 * kGroupThreads);
  }

  __device__ __forceinline__ void pass_turn() const {
    barrier_arrive(kTurnBarriers + (group + 1) % Memory::kGroups, 2 * kGroupThreads);
  }

  __device__ __forceinline__ void start_scores(int stage) {
    const TilePlace q(memory.q[jobs_used % kStages][0][group * kGroupRows], 0), k(memory.k[stage][0][0], 0);
    begin_products();
    product_with_transpose<T, false>(scores, q.at(0), k.at(0));
#pragma unroll
    for (int depth = kDepth; depth < kWidth; depth += kDepth) {
      const int panel = depth / kPanel, column = depth % kPanel;
      product_with_transpose<T, true>(scores, q.at(panel * Memory::kRows * kPanel + column),
                                      k.at(panel * kTileKeys * kPanel + column));
    }
    end_products();
  }

  __device__ __forceinline__ void await_keys(int use) {
    memory.k_slots[use % kStages].filled.wait(use / kStages);
  }

  // Absent keys' values must be cleared, since 0 times NaN is NaN. The first warpgroup, which leads every
  // round of turns, does that for all. So if this returns true, take a turn before reading the values.
  __device__ __forceinline__ bool await_values(int use) {
    Slot<KeyTile>& slot = memory.v_slots[use % kStages];
    slot.filled.wait(use / kStages);
    if (KeyBits(slot.label.present).all()) return false;
    if (group > 0) return true;
    constexpr int kRowPacks = kPanel / kPackSize<T>;
#pragma unroll 1
    for (int key = threadIdx.x % kGroupThreads / kRowPacks; key < kTileKeys;
         key += kGroupThreads / kRowPacks) {
      if (slot.label.present.words[key / 32] >> key % 32 & 1) continue;
      for (auto& panel : memory.v[use % kStages])
        Pack<T>{}.store(panel[key] + threadIdx.x % kRowPacks * kPackSize<T>);
    }
    publish_shared();
    return true;
  }

  __device__ __forceinline__ void start_outputs(int stage) {
    const TilePlace v(memory.v[stage][0][0], kTileKeys * kPanel);
    pin(outputs);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileKeys / kDepth; ++step) {
      product_from_registers<T>(outputs, weights[step], v.at(step * kDepth * kPanel));
    }
    end_products();
  }

  __device__ __forceinline__ void hide(const KeyTile& tile) {
    const int left = call.options.left, right = call.options.right;
    const int own = warp_position - tile.first_position;  // the warp's first query, as a key of this tile
    if (tile.present.all() && own + kTileRows - 1 <= left && kTileKeys - 1 - own <= right) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int key = own + group_index() + row * kTileRows / 2;
      const KeyBits visible = tile.present & KeyBits::range(max(key, left) - left, key + right + 1);
#pragma unroll
      for (int index = 0; index < kTileKeys / 4; ++index) {
        const int column = index / 2 * kTileColumns + index % 2;
        const uint32_t bits = visible.words[column / 32] >> 2 * member_index();
        if (!(bits & 1u << column % 32)) score(row, index) = -INFINITY;
      }
    }
  }

  __device__ __forceinline__ float& score(int row, int index) {
    return scores[index / 2 * 4 + 2 * row + index % 2];
  }

  // A maximum may lag by a factor of 2**kSlack, so that most tiles need not rescale the outputs.
  __device__ __forceinline__ void follow_maxima() {
    constexpr float kSlack = 8;
    constexpr float kLargestOffset = 1024;  // which is rounded by less than half precision shows
    float largest[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      largest[row] = totals[row].max;
#pragma unroll
      for (int index = 0; index < kTileKeys / 4; ++index)
        largest[row] = fmaxf(largest[row], score(row, index));
    }
    raised =
        __any_sync(kAllLanes, fmaxf(largest[0] - totals[0].max, largest[1] - totals[1].max) * rate > kSlack);
    if (!raised) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float max = warp_max<kMembers>(largest[row]);
      shrink[row] = fast_exp2((totals[row].max - max) * rate);
      totals[row] = {max, totals[row].sum * shrink[row]};
      offsets[row] = max * rate;
    }
    huge = __any_sync(kAllLanes, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargestOffset);
  }

  // Turns a tile's scores into weights, in place.
  __device__ __forceinline__ void exponentiate(int use) {
    Slot<KeyTile>& slot = memory.k_slots[use % kStages];
    const KeyTile tile = slot.label;
    free(slot);
    hide(tile);
    follow_maxima();
    if (huge) {
      offsets[0] = offsets[1] = 0;
#pragma unroll
      for (int index = 0; index < kTileKeys / 2; ++index) scores[index] -= totals[index / 2 % 2].max;
    }
#pragma unroll
    for (int index = 0; index < kTileKeys / 2; ++index) {
      scores[index] = fast_exp2(fmaf(scores[index], rate, -offsets[index / 2 % 2]));
      totals[index / 2 % 2].sum += scores[index];
    }
    pin(scores);
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int step = 0; step < kTileKeys / kDepth; ++step) {
      const Pack<T> pack = Pack<T>::of([&](int i) { return scores[8 * step + i]; });
      memcpy(weights[step], pack.words, sizeof(pack));
    }
  }

  __device__ __forceinline__ void attend(int key_tiles) {
    await_keys(tiles_used);
    take_turn();
    start_scores(tiles_used % kStages);
    pass_turn();
    await_products<0>(scores);
    exponentiate(tiles_used);
    round_weights();
    if (key_tiles > 1) await_keys(tiles_used + 1);
    for (int left = key_tiles - 1; left > 0; --left) {
      const int last = tiles_used++;
      await_values(last);
      take_turn();
      start_scores(tiles_used % kStages);
      start_outputs(last % kStages);
      pass_turn();
      await_products<1>(scores);
      exponentiate(tiles_used);
      // This wait's branch also stops ptxas from moving the next one above the exponentials.
      if (left > 1) await_keys(tiles_used + 1);
      await_products<0>(outputs);
      free(memory.v_slots[last % kStages]);
      round_weights();
      if (raised) {
#pragma unroll
        for (int index = 0; index < kWidth / 2; ++index) outputs[index] *= shrink[index / 2 % 2];
      }
    }
    const int last = tiles_used++;
    if (await_values(last)) {
      take_turn();
      pass_turn();
    }
    start_outputs(last % kStages);
    await_products<0>(outputs);
    free(memory.v_slots[last % kStages]);
  }

  // Through shared memory, so that a row leaves in whole packs.
  __device__ __forceinline__ void store(const Job& job) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own_row = warp_row + group_index() + row * kTileRows / 2;
      const float sum = warp_sum<kMembers>(totals[row].sum);
      const float factor = 1 / sum;
#pragma unroll
      for (int index = 0; index < kWidth / kTileColumns; ++index) {
        const auto pair = Pack<T, 2>::of([&](int i) { return outputs[4 * index + 2 * row + i] * factor; });
        T* place = &memory.out[own_row][index * kTileColumns + 2 * member_index()];
        *reinterpret_cast<uint32_t*>(place) = sum == 0 ? 0 : pair.words[0];
      }
      if (call.lse && member_index() == 0 && own_row < job.rows) {
        *call.lse.at<float>(job.batch, job.head, job.first_row + own_row) =
            totals[row].max * call.options.scale + logf(sum);
      }
    }
    __syncwarp();
    constexpr int kRowPacks = kWidth / kPackSize<T>;
    const int column = lane_index() % kRowPacks * kPackSize<T>;
    T* out = call.out.at<T>(job.batch, job.head, job.first_row) + column;
#pragma unroll
    for (int step = 0; step < kTileRows; step += kWarp / kRowPacks) {
      const int row = warp_row + step + lane_index() / kRowPacks;
      if (row < job.rows && column < call.out.shape[3]) {
        Pack<T>::load(&memory.out[row][column]).store(out + row * call.out.stride[2]);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void run() {
    if (group == Memory::kGroups - 1) pass_turn();
    for (;; ++jobs_used) {
      Slot<Job>& slot = memory.q_slots[jobs_used % kStages];
      slot.filled.wait(jobs_used / kStages);
      const int key_tiles = warp_uniform(slot.label.key_tiles);
      if (key_tiles < 0) break;
      warp_position = slot.label.first_position + warp_row;
      totals[0] = totals[1] = {};
      huge = true;
#pragma unroll
      for (float& output : outputs) output = 0;
      if (key_tiles > 0) attend(key_tiles);
      const Job job = slot.label;
      free(slot);
      store(job);
    }
    if (group == 0) take_turn();
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__((TiledMemory<T, kWidth>::kGroups + 1) * kGroupThreads, 1)
    tiled_attention_kernel(const __grid_constant__ TiledArguments call) {
#ifdef FASTLM_HOPPER
  using Memory = TiledMemory<T, kWidth>;
  Memory& memory = shared_memory<Memory>();
  if (threadIdx.x == 0) {
    const auto initialise = [](auto& slot) {
      slot.filled.initialise(1);
      slot.freed.initialise(4 * Memory::kGroups);
    };
    for (auto& slot : memory.q_slots) initialise(slot);
    for (auto& slot : memory.k_slots) initialise(slot);
    for (auto& slot : memory.v_slots) initialise(slot);
    publish_shared();
  }
  if (threadIdx.x == kWarp) {
    prefetch_map(call.q);
    prefetch_map(call.k);
    prefetch_map(call.v);
  }
  __syncthreads();
  await_inputs(call);
  const int group = warp_uniform(threadIdx.x / kGroupThreads);
  if (group == 0) {
    shrink_registers<Memory::kGroups == 2 ? 56 : 32>();
    if (warp_index() == 0) Feeder<T, kWidth>{call, memory}.run();
  } else {
    grow_registers<Memory::kGroups == 2 ? 224 : 160>();
    Warpgroup<T, kWidth>{call, memory, group - 1}.run();
  }
#endif
}

// Resets the count of jobs, and packs the key mask: a block for each tile of it.
__global__ void prepare_jobs_kernel(const __grid_constant__ TiledArguments call) {
  await_inputs(call);
  admit_next_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *call.jobs_taken = 0;
  if (!call.key_bits) return;
  const int tiles = ceil_div(call.keys, kTileKeys);
  const int key = blockIdx.x % tiles * kTileKeys + threadIdx.x;
  const bool shown = key < call.keys && *call.options.key_mask.at<bool>(blockIdx.x / tiles, key);
  const uint32_t word = __ballot_sync(kAllLanes, shown);
  if (lane_index() == 0) call.key_bits[blockIdx.x].words[warp_index()] = word;
}

template <class T, int kWidth>
void launch_tiled(const Tensor& q, const Tensor& k, const Tensor& v, TiledArguments call,
                  const Allocate& allocate, Stream stream) {
  using Memory = TiledMemory<T, kWidth>;
  const auto [batch, heads, queries, size] = q.shape;
  const Tensor& starts = call.options.query_starts;
  call.sequences = starts ? starts.shape[0] - 1 : batch;
  call.keys = k.shape[2];
  call.group = heads / k.shape[1];
  const int64_t tiles = starts ? queries / Memory::kRows + call.sequences : ceil_div(queries, Memory::kRows);
  const int64_t mask_tiles = call.options.key_mask ? batch * ceil_div(k.shape[2], kTileKeys) : 0;
  decline_unless(tiles * batch * heads < 1 << 30 && mask_tiles < 1 << 30, "the batch is too large");
  call.tiles = tiles;
  call.heads = batch * heads;
  const int64_t key_head_bytes = k.shape[2] * 2 * kWidth * sizeof(T);
  call.section = std::min(std::max<int64_t>(kSectionBytes / key_head_bytes, 1) * call.group, batch * heads);
  call.q = map_tiles(q, Memory::kRows, stream);
  call.k = map_tiles(k, kTileKeys, stream);
  call.v = map_tiles(v, kTileKeys, stream);

  const int blocks = std::min(call.tiles * call.heads, gpu_of(stream).multiprocessors);
  if (mask_tiles || blocks < call.tiles * call.heads) {
    auto* workspace =
        reinterpret_cast<KeyBits*>(allocate((1 + mask_tiles) * sizeof(KeyBits) / sizeof(float)));
    call.jobs_taken = workspace->words;
    call.key_bits = mask_tiles ? workspace + 1 : nullptr;
    launch(prepare_jobs_kernel, {dim3(std::max<int64_t>(mask_tiles, 1)), dim3(kTileKeys)}, stream, call);
  }
  const Grid grid = {dim3(blocks), dim3((Memory::kGroups + 1) * kGroupThreads), sizeof(Memory)};
  launch(tiled_attention_kernel<T, kWidth>, grid, stream, call);
}

bool can_be_mapped(const Tensor& tensor) {
  for (int dimension = 0; dimension < 3; ++dimension) {
    if (tensor.shape[dimension] != 1 && (tensor.shape[dimension] == 0 || tensor.stride[dimension] <= 0))
      return false;
  }
  return is_packed(tensor);
}

}  // namespace

void tiled_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
                     const AttentionOptions& options, const Allocate& allocate, Stream stream) {
  check_attention(q, k, v, out, lse, options);
  decline_unless(gpu_of(stream).is_hopper && q.dtype != DType::float32,
                 "packed sequences and more than 16 queries need half precision and a Hopper GPU");
  decline_unless(
      !options.mask && !options.bias && !options.alibi_slopes && !options.sinks && !options.key_lengths &&
          options.softcap == 0 && options.dropout_p == 0 && options.scale > 1e-10f && options.scale < 1e10f,
      "for more than 16 queries it serves a positive scale, a window, a key mask and packed sequences");
  const int64_t width = std::max(q.shape[3], v.shape[3]);
  decline_unless(width <= 128 && v.shape[3] > 0, "it serves head sizes up to 128");
  decline_unless(can_be_mapped(q) && can_be_mapped(k) && can_be_mapped(v) && is_packed(out),
                 "rows must be aligned to 16 bytes, and no tensor empty or expanded");
  const TiledArguments call = {.out = out, .lse = lse, .options = options};
  with_type(q.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      (width <= 64 ? launch_tiled<T, 64> : launch_tiled<T, 128>)(q, k, v, call, allocate, stream);
    }
  });
}

}  // namespace fastlm::cuda
