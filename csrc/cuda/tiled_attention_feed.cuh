// The half of tiled_attention.cu that decides what to compute, and brings it into shared memory.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/reduce.cuh"

namespace fastlm::cuda {

constexpr int kPanel = 64;  // columns
constexpr int kGroupThreads = 4 * kWarp;
constexpr int kGroupRows = 64;
constexpr int kTileKeys = 128;
constexpr int kStages = 2;

// A bit for each key of a tile.
struct alignas(16) KeyBits {
  uint32_t words[kTileKeys / 32];

  // The keys from `begin` up to `end`, which may lie outside the tile.
  static __device__ __forceinline__ KeyBits range(int begin, int end) {
    const auto below = [](int count) { return count >= 32 ? ~0u : (1u << max(count, 0)) - 1; };
    begin = max(begin, 0);
    end = max(end, 0);
    KeyBits bits;
#pragma unroll
    for (int word = 0; word < 4; ++word)
      bits.words[word] = below(end - 32 * word) & ~below(begin - 32 * word);
    return bits;
  }

  __device__ __forceinline__ KeyBits operator&(const KeyBits& other) const {
    return {{words[0] & other.words[0], words[1] & other.words[1], words[2] & other.words[2],
             words[3] & other.words[3]}};
  }
  __device__ __forceinline__ bool all() const { return !~(words[0] & words[1] & words[2] & words[3]); }
  __device__ __forceinline__ bool any() const { return words[0] | words[1] | words[2] | words[3]; }
};

struct TiledArguments {
  TileMap q, k, v;
  Tensor out, lse;
  AttentionOptions options;
  int sequences, keys;
  int group;  // query heads for each key head
  // Jobs form a grid of query tiles by heads (of all sequences, unless packed), taken in sections of so many
  // heads that their keys stay in L2, and within a section the long tiles of a causal call first.
  int tiles, heads, section;
  uint32_t* jobs_taken;  // beyond each block's first; null if there are no more
  KeyBits* key_bits;     // the key mask, [B, key tiles]
};

// One tile of one head's queries.
struct Job {
  int batch, head;
  int first_row, rows;  // in q
  int first_position;
  int key_tiles;  // -1 ends the block
};

struct KeyTile {
  KeyBits present;  // the other keys may hold NaN
  int first_position;
};

// A buffer that the feeder fills and the warpgroups then free. Each use is a phase of both barriers.
template <class Label>
struct Slot {
  Label label;
  PhaseBarrier filled, freed;
};

template <class T, int kWidth>
struct TiledMemory {
  // A narrow head has more exponentials for each product, and registers to spare for a third warpgroup.
  static constexpr int kGroups = kWidth == 64 ? 3 : 2;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kPanels = kWidth / kPanel;

  T q[kStages][kPanels][kRows][kPanel];
  T k[kStages][kPanels][kTileKeys][kPanel];
  T v[kStages][kPanels][kTileKeys][kPanel];
  T out[kRows][kWidth + 8];  // padded so that a warp's rows lie in different banks
  Slot<Job> q_slots[kStages];
  Slot<KeyTile> k_slots[kStages], v_slots[kStages];
};

// One warp, running ahead of the warpgroups as far as the slots allow.
template <class T, int kWidth>
struct Feeder {
  using Memory = TiledMemory<T, kWidth>;
  const TiledArguments& call;
  Memory& memory;
  int jobs_fed = 0, tiles_fed = 0;
  uint32_t taken = 0;  // in the first lane, what the count of jobs was when this block last added to it
  Job job;
  int key_start, key_count;  // of the job's sequence

  template <class Label, int kRows>
  __device__ __forceinline__ void fill(Slot<Label> (&slots)[kStages],
                                       T (&tiles)[kStages][Memory::kPanels][kRows][kPanel], int use,
                                       const Label& label, const TileMap& map, int head, int row) {
    Slot<Label>& slot = slots[use % kStages];
    auto& tile = tiles[use % kStages];
    if (lane_index() == 0) {
      slot.freed.wait(use / kStages - 1);
      slot.label = label;
      slot.filled.arrive_expecting(sizeof(tile));
#pragma unroll
      for (int panel = 0; panel < Memory::kPanels; ++panel) {
        copy_panel(tile[panel], map, job.batch, head, row, panel * kPanel, slot.filled);
      }
    }
    __syncwarp();
  }

  // The starts are on the device and unchecked, so they are clamped.
  static __device__ __forceinline__ void read_span(const Tensor& starts, int sequence, int& start,
                                                   int& count) {
    start = min(max(*starts.at<int32_t>(sequence), 0), count);
    count = min(max(*starts.at<int32_t>(sequence + 1), start), count) - start;
  }

  __device__ __forceinline__ void locate(int index) {
    const int first_head = index / (call.section * call.tiles) * call.section;
    const int within = index - first_head * call.tiles;
    const int width = min(call.heads - first_head, call.section);
    const int head = first_head + within % width;
    int tile = call.tiles - 1 - within / width;
    int query_start = 0, queries = call.out.shape[2];
    key_start = 0;
    key_count = call.keys;
    if (const Tensor& starts = call.options.query_starts) {
      // Sequence s has the tiles from starts[s] / kRows + s on.
      int sequence = 0;
      for (int later = 1 + lane_index(); later < call.sequences; later += kWarp) {
        sequence += *starts.at<int32_t>(later) / Memory::kRows + later <= tile;
      }
      sequence = warp_sum(sequence);
      read_span(starts, sequence, query_start, queries);
      read_span(call.options.key_starts, sequence, key_start, key_count);
      tile = max(tile - query_start / Memory::kRows - sequence, 0);
    }
    const int heads = call.out.shape[1], first = tile * Memory::kRows;
    job = {head / heads, head % heads, query_start + first, min(queries - first, Memory::kRows),
           first + key_count - queries};
  }

  __device__ __forceinline__ void take_next_job() {
    if (call.jobs_taken && lane_index() == 0) taken = atomicAdd(call.jobs_taken, 1u);
  }

  __device__ __forceinline__ void feed_job() {
    const int begin = max(job.first_position, call.options.left) - call.options.left;
    const int end = min(job.first_position + job.rows + call.options.right, key_count);
    const int first_tile = begin / kTileKeys, end_tile = end > begin ? ceil_div(end, kTileKeys) : 0;
    const auto present_in = [&](int tile) {
      const KeyBits seen = KeyBits::range(begin - tile * kTileKeys, end - tile * kTileKeys);
      return call.key_bits ? seen & call.key_bits[int64_t{job.batch} * ceil_div(call.keys, kTileKeys) + tile]
                           : seen;
    };
    // Each lane looks at one tile.
    const auto shown_from = [&](int tile) {
      return __ballot_sync(kAllLanes,
                           tile + lane_index() < end_tile && present_in(tile + lane_index()).any());
    };
    for (int tile = first_tile; tile < end_tile; tile += kWarp) job.key_tiles += __popc(shown_from(tile));

    fill(memory.q_slots, memory.q, jobs_fed++, job, call.q, job.head, job.first_row);

    // In the order of need: a tile's values come after the next tile's keys.
    const int key_head = job.head / call.group;
    const int last_use = tiles_fed + job.key_tiles - 1;
    int previous = -1;
    const auto fill_values = [&] {
      if (previous < 0) return;
      const KeyTile label = {present_in(previous), previous * kTileKeys};
      fill(memory.v_slots, memory.v, tiles_fed - 1, label, call.v, key_head,
           key_start + label.first_position);
    };
    for (int first = first_tile; first < end_tile; first += kWarp) {
      for (uint32_t shown = shown_from(first); shown; shown &= shown - 1) {
        // As late as still hides the wait for it, so that the blocks end together.
        if (tiles_fed == last_use) take_next_job();
        const int tile = first + __ffs(shown) - 1;
        const KeyTile label = {present_in(tile), tile * kTileKeys};
        fill(memory.k_slots, memory.k, tiles_fed, label, call.k, key_head, key_start + label.first_position);
        fill_values();
        previous = tile;
        ++tiles_fed;
      }
    }
    fill_values();
  }

  __device__ __forceinline__ void run() {
    for (uint32_t index = blockIdx.x; index < static_cast<uint32_t>(call.tiles * call.heads);) {
      locate(index);
      if (job.rows > 0) feed_job();
      if (job.key_tiles == 0) take_next_job();
      if (!call.jobs_taken) break;
      index = gridDim.x + warp_uniform(taken);
    }
    if (lane_index() > 0) return;
    Slot<Job>& slot = memory.q_slots[jobs_fed % kStages];
    slot.freed.wait(jobs_fed / kStages - 1);
    slot.label.key_tiles = -1;
    slot.filled.arrive();
  }
};

}  // namespace fastlm::cuda
