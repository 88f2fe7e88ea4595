// Attention for a few queries over many keys, with rotary and the cache append fused.
//
// The queries of all heads that share a key head form the rows of a tile, so a key is read once for all of
// them. A block takes one tile and one split of the keys, and each of its warps 16 keys at a time, straight
// from global memory into the tensor cores. Warps, and then splits, are merged as partial softmaxes. Memory
// bandwidth bounds a long cache, and the chain of dependent loads a short one.
#include "common/checks.h"
#include "cuda/cache.cuh"
#include "cuda/normaliser.cuh"
#include "cuda/product.cuh"

namespace fastlm::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpKeys = 16;

// Blocks on one multiprocessor, as their registers allow.
template <class T, int kHeadSize>
constexpr int kResidentBlocks = sizeof(T) * kHeadSize <= 128 ? 2 : 1;

struct AttentionArguments {
  Tensor q, k, v, out, lse;
  CacheUpdate update;
  AttentionOptions options;
  int group;  // query heads for each key head
  int row_tiles, splits;
  float* workspace;  // a Partial for each row of `out` and each split
};

// One row's softmax over some of the keys, not yet divided by its sum.
template <int kHeadSize>
struct Partial {
  float values[kHeadSize];
  float max, sum;
};

template <class T, int kHeadSize>
struct alignas(16) AttentionMemory {
  T queries[kTileRows][kHeadSize + 64 / sizeof(T)];  // padded so that two rows lie in different banks
  // A Partial for each warp and row follows.
};

struct Merged {
  Normaliser<float> total;
  float value = 0;
};

template <int kHeadSize>
__device__ __forceinline__ Merged merge(const Partial<kHeadSize>* partials, int count, int stride,
                                        int column) {
  Merged merged;
#pragma unroll 8
  for (int index = 0; index < count; ++index) {
    const Partial<kHeadSize>& partial = partials[index * stride];
    const float max = fmaxf(merged.total.max, partial.max);
    const float old_share = fast_exp2((merged.total.max - max) * kLog2E);
    const float new_share = fast_exp2((partial.max - max) * kLog2E);
    merged.value = merged.value * old_share + partial.values[column] * new_share;
    merged.total = {max, merged.total.sum * old_share + partial.sum * new_share};
  }
  return merged;
}

template <class T>
__device__ __forceinline__ void finish(const AttentionArguments& call, int sequence, int head, int query,
                                       int column, Merged merged) {
  Normaliser<float>& total = merged.total;
  const bool saw_nothing = total.sum == 0;
  if (call.options.sinks) {
    const float sink = call.options.sinks.at<float>()[head];
    const float max = fmaxf(total.max, sink);
    merged.value *= fast_exp2((total.max - max) * kLog2E);
    total.raise_max(max, kLog2E);
    total.sum += total.weight(sink, kLog2E);
  }
  call.out.at<T>(sequence, head, query)[column] = static_cast<T>(saw_nothing ? 0 : merged.value / total.sum);
  if (call.lse && column == 0) *call.lse.at<float>(sequence, head, query) = total.max + logf(total.sum);
}

// A warp's running softmax. Each lane follows the two rows that product.cuh calls upper (0) and lower (1).
template <class T, int kHeadSize>
struct WarpAttention {
  static constexpr int kKeyStep = kMembers * kPackSize<T>;
  static constexpr int kKeyPacks = kHeadSize / kKeyStep;
  static constexpr int kValueSize = std::min(kPackSize<T>, kHeadSize / kTileColumns);
  static constexpr int kValueStep = kTileColumns * kValueSize;
  static constexpr int kValuePacks = kHeadSize / kValueStep;
  using Values = Pack<T, kValueSize>;

  int positions[2];
  float slopes[2];
  Normaliser<float> totals[2];
  // Column c of the product outputs[pack][i] is the head's element pack * kValueStep + c * kValueSize + i.
  float outputs[kValuePacks][kValueSize][4] = {};

  // Of the 16 keys, the four whose scores this lane receives, and whose values it therefore loads.
  static __device__ __forceinline__ int own_key(int index) {
    return index / 2 * kTileColumns + 2 * member_index() + index % 2;
  }

  // Element i of four rows of values.
  static __device__ __forceinline__ Pack<T, 4> column_of(const Values (&rows)[4], int i) {
    if constexpr (std::is_same_v<T, float>) {
      return {{rows[0].words[i], rows[1].words[i], rows[2].words[i], rows[3].words[i]}};
    } else {
      const int halves = i % 2 ? 0x7632 : 0x5410;
      return {{__byte_perm(rows[0].words[i / 2], rows[1].words[i / 2], halves),
               __byte_perm(rows[2].words[i / 2], rows[3].words[i / 2], halves)}};
    }
  }

  // Takes in the keys from `first` on; lane l holds the slot of key first + l % 16. A key without a slot is
  // never loaded, so what its memory holds cannot reach the result.
  __device__ __forceinline__ void add_keys(const AttentionArguments& call,
                                           const AttentionMemory<T, kHeadSize>& memory, int first,
                                           KeySlot slot) {
    Pack<T> keys[2][kKeyPacks] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t offset = __shfl_sync(kAllLanes, slot.k, half * kTileColumns + group_index());
      const T* row = call.k.at<T>() + offset + member_index() * kPackSize<T>;
#pragma unroll
      for (int pack = 0; pack < kKeyPacks; ++pack) {
        if (offset >= 0) keys[half][pack] = Pack<T>::load_once(row + pack * kKeyStep);
      }
    }
    Values values[kValuePacks][4] = {};
    bool present[4];
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const int64_t offset = __shfl_sync(kAllLanes, slot.v, own_key(key));
      const T* row = call.v.at<T>() + offset + group_index() * kValueSize;
      present[key] = offset >= 0;
#pragma unroll
      for (int pack = 0; pack < kValuePacks; ++pack) {
        if (present[key]) values[pack][key] = Values::load_once(row + pack * kValueStep);
      }
    }

    float products[2][4] = {};
#pragma unroll
    for (int pack = 0; pack < kKeyPacks; ++pack) {
      const int column = pack * kKeyStep + member_index() * kPackSize<T>;
      const Pack<T> upper = Pack<T>::load(&memory.queries[group_index()][column]);
      const Pack<T> lower = Pack<T>::load(&memory.queries[group_index() + kTileRows / 2][column]);
      add_product(products[0], upper, lower, keys[0][pack]);
      add_product(products[1], upper, lower, keys[1][pack]);
    }

    Pack<T, 4> weights[2];
    float shrink[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const AttentionOptions& options = call.options;
      float scores[4];
      float max = totals[row].max;
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        const int distance = first + own_key(key) - positions[row];
        float score = products[key / 2][2 * row + key % 2] * options.scale;
        if (options.softcap > 0) score = options.softcap * tanhf(score / options.softcap);
        score -= slopes[row] * abs(distance);
        scores[key] =
            present[key] && distance >= -options.left && distance <= options.right ? score : -INFINITY;
        max = fmaxf(max, scores[key]);
      }
      max = warp_max<kMembers>(max);
      shrink[row] = fast_exp2((totals[row].max - max) * kLog2E);
      totals[row] = {max, totals[row].sum * shrink[row]};
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        scores[key] = totals[row].weight(scores[key], kLog2E);
        totals[row].sum += scores[key];
      }
      weights[row] = Pack<T, 4>::of([&](int key) { return scores[key]; });
    }

#pragma unroll
    for (int pack = 0; pack < kValuePacks; ++pack) {
#pragma unroll
      for (int i = 0; i < kValueSize; ++i) {
#pragma unroll
        for (int index = 0; index < 4; ++index) outputs[pack][i][index] *= shrink[index / 2];
        add_product(outputs[pack][i], weights[0], weights[1], column_of(values[pack], i));
      }
    }
  }

  __device__ __forceinline__ void store(Partial<kHeadSize>* partials, int rows, bool broken) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float sum = warp_sum<kMembers>(totals[row].sum);
      if (group_index() + row * kTileRows / 2 >= rows) continue;
      Partial<kHeadSize>& partial = partials[group_index() + row * kTileRows / 2];
      if (member_index() == 0) {
        partial.max = totals[row].max;
        partial.sum = broken ? NAN : sum;
      }
#pragma unroll
      for (int index = 0; index < 2 * kValuePacks * kValueSize; ++index) {
        const int pack = index / (2 * kValueSize), side = index / kValueSize % 2, i = index % kValueSize;
        partial.values[pack * kValueStep + (2 * member_index() + side) * kValueSize + i] =
            outputs[pack][i][2 * row + side];
      }
    }
  }
};

// Grid: x is the sequence, key head and row tile; y is the split.
template <class T, int kHeadSize>
__global__ void __launch_bounds__(kWarps* kWarp, (kResidentBlocks<T, kHeadSize>))
    attention_kernel(const __grid_constant__ AttentionArguments call) {
  await_inputs(call);
  admit_next_kernel();
  const AttentionOptions& options = call.options;
  auto& memory = shared_memory<AttentionMemory<T, kHeadSize>>();
  const int queries = call.q.shape[2];
  const int key_heads = call.k.shape[1];
  const int sequence = blockIdx.x / call.row_tiles / key_heads;
  SequenceKeys keys(call.k, call.v, options, sequence, blockIdx.x / call.row_tiles % key_heads);
  keys.broken |= call.update.cos && keys.length > call.update.cos.shape[0];

  const int first_row = blockIdx.x % call.row_tiles * kTileRows;
  const int rows = min(kTileRows, call.group * queries - first_row);
  const auto head_of = [&](int row) { return keys.head * call.group + (first_row + row) % call.group; };
  const auto query_of = [&](int row) { return (first_row + row) / call.group; };

  // The splits share out the keys that some query sees, which include all new ones.
  const int first_seen = max(keys.length - queries, options.left) - options.left;
  const int split_keys = round_up(ceil_div(keys.length - first_seen, call.splits), kWarpKeys);
  const int begin = first_seen + blockIdx.y * split_keys;
  const int end = min(begin + split_keys, keys.length);
  const auto slot_from = [&](int first) {
    const int position = first + lane_index() % kWarpKeys;
    return position < end ? keys.slot(position) : KeySlot{};
  };
  const auto prefetch_slot = [&](KeySlot slot) {
    if (!slot) return;
    const T* row = lane_index() < kWarpKeys ? call.k.at<T>() + slot.k : call.v.at<T>() + slot.v;
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 128 / sizeof(T)) prefetch_line(row + column);
  };
  int first = begin + warp_index() * kWarpKeys;
  KeySlot slot = slot_from(first);
  prefetch_slot(slot);

  constexpr int kPacks = kHeadSize / kPackSize<T>;
  for (int index = threadIdx.x; index < kTileRows * kPacks; index += blockDim.x) {
    const int row = index / kPacks, column = index % kPacks * kPackSize<T>;
    Pack<T> pack = {};
    if (row < rows) {
      const T* query = call.q.at<T>(sequence, head_of(row), query_of(row));
      pack = load_rotated<T, kHeadSize>(query, column, keys.length - queries + query_of(row), call.update);
    }
    pack.store(&memory.queries[row][column]);
  }
  // A block reads no new key but those that it stored itself; other row tiles store the same bytes.
  if (call.update.k) append_tokens<T, kHeadSize>(keys, call.update, begin, end);
  __syncthreads();

  WarpAttention<T, kHeadSize> warp;
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    const int row = group_index() + index * kTileRows / 2;
    warp.positions[index] = keys.length - queries + query_of(row);
    warp.slopes[index] = options.alibi_slopes ? *options.alibi_slopes.at<float>(sequence, head_of(row)) : 0;
  }
  while (first < end) {
    const int next = first + kWarps * kWarpKeys;
    const KeySlot next_slot = slot_from(next);
    if (call.splits == 1) prefetch_slot(next_slot);  // with splits, this costs more than it saves
    warp.add_keys(call, memory, first, slot);
    first = next;
    slot = next_slot;
  }

  auto* partials = reinterpret_cast<Partial<kHeadSize>*>(&memory + 1);
  warp.store(partials + warp_index() * rows, rows, __ballot_sync(kAllLanes, keys.broken));
  __syncthreads();
  for (int index = threadIdx.x; index < rows * kHeadSize; index += blockDim.x) {
    const int row = index / kHeadSize, column = index % kHeadSize;
    const Merged merged = merge(partials + row, kWarps, rows, column);
    if (call.splits == 1) {
      finish<T>(call, sequence, head_of(row), query_of(row), column, merged);
      continue;
    }
    const int64_t out_row = (sequence * call.q.shape[1] + head_of(row)) * queries + query_of(row);
    auto& partial = reinterpret_cast<Partial<kHeadSize>*>(call.workspace)[out_row * call.splits + blockIdx.y];
    partial.values[column] = merged.value;
    if (column == 0) {
      partial.max = merged.total.max;
      partial.sum = merged.total.sum;
    }
  }
}

// A block merges the splits of one row of `out`, a thread an element.
template <class T, int kHeadSize>
__global__ void merge_splits_kernel(const __grid_constant__ AttentionArguments call) {
  await_inputs(call);
  admit_next_kernel();
  const int heads = call.q.shape[1], queries = call.q.shape[2];
  const auto* partials =
      reinterpret_cast<Partial<kHeadSize>*>(call.workspace) + int64_t{blockIdx.x} * call.splits;
  finish<T>(call, blockIdx.x / queries / heads, blockIdx.x / queries % heads, blockIdx.x % queries,
            threadIdx.x, merge(partials, call.splits, 1, threadIdx.x));
}

// The number of splits that ends soonest, given that blocks run in waves of `slots`.
int count_splits(int64_t tiles, int64_t keys, int64_t slots) {
  // Starting and ending a block, and merging splits, in the time of that many keys.
  constexpr int kBlockCost = 256, kMergeCost = 512, kSplitCost = 8;
  const auto cost = [&](int splits) {
    const int64_t merging = splits > 1 ? kMergeCost + kSplitCost * splits : 0;
    return ceil_div(tiles * splits, slots) * (ceil_div(keys, splits) + kBlockCost) + merging;
  };
  int best = 1;
  for (int splits = 2; splits <= std::min<int64_t>(keys / 64, std::max<int64_t>(slots / tiles, 8));
       ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

template <class T, int kHeadSize>
void launch_attention(AttentionArguments call, const Allocate& allocate, Stream stream) {
  const auto [batch, heads, queries, size] = call.q.shape;
  const AttentionOptions& options = call.options;
  call.group = heads / call.k.shape[1];
  call.row_tiles = ceil_div(call.group * queries, kTileRows);
  const int64_t tiles = batch * call.k.shape[1] * call.row_tiles;

  // The lengths are on the device, so the splits follow from the most keys that there can be.
  const int64_t capacity = call.k.shape[2] * (options.page_table ? options.page_table.shape[1] : 1);
  const int64_t most_keys = std::min(capacity, options.left + queries);
  const int slots = kResidentBlocks<T, kHeadSize> * gpu_of(stream).multiprocessors;
  call.splits = count_splits(tiles, most_keys, slots);
  const int64_t out_rows = batch * heads * queries;
  if (call.splits > 1)
    call.workspace = allocate(out_rows * call.splits * sizeof(Partial<kHeadSize>) / sizeof(float));

  const int rows = std::min<int64_t>(call.group * queries, kTileRows);
  const size_t shared_bytes =
      sizeof(AttentionMemory<T, kHeadSize>) + kWarps * rows * sizeof(Partial<kHeadSize>);
  launch(attention_kernel<T, kHeadSize>, {dim3(tiles, call.splits), dim3(kWarps * kWarp), shared_bytes},
         stream, call);
  if (call.splits > 1)
    launch(merge_splits_kernel<T, kHeadSize>, {dim3(out_rows), dim3(kHeadSize)}, stream, call);
}

}  // namespace

void attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse,
               const CacheUpdate& update, const AttentionOptions& options, const Allocate& allocate,
               Stream stream) {
  check_attention(q, k, v, out, lse, options);
  if (update.k || update.cos) check_cache_update(q, k, v, update, options);
  const auto [batch, heads, queries, size] = q.shape;
  decline_unless(queries <= kFewQueries, "it serves at most 16 queries");
  decline_unless(batch * heads * queries < 1 << 30, "the batch is too large");
  decline_unless((size == 32 || size == 64 || size == 128) && v.shape[3] == size,
                 "it serves keys and values of one size: 32, 64 or 128");
  decline_unless(!options.mask && !options.bias && !options.query_starts && options.dropout_p == 0,
                 "it serves no mask, bias, packed sequences or dropout");
  for (const Tensor* tensor : {&q, &k, &v, &update.k, &update.v, &update.cos, &update.sin}) {
    decline_unless(is_packed(*tensor), "rows must be aligned to 16 bytes");
  }
  const AttentionArguments call = {q, k, v, out, lse, update, options};
  with_type(q.dtype, [&]<class T>(T) {
    if (q.shape[3] == 32) return launch_attention<T, 32>(call, allocate, stream);
    if (q.shape[3] == 64) return launch_attention<T, 64>(call, allocate, stream);
    launch_attention<T, 128>(call, allocate, stream);
  });
}

}  // namespace fastlm::cuda
