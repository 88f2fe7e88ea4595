// Rotary position embedding, alone and on the way into a KV cache. A thread takes a few tokens at a time
// through all their heads, which share cos and sin. Bound by memory.
#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

struct Angles {
  const float* cos;
  const float* sin;
  int64_t count;
  float direction;  // 1, or -1 to rotate back
};

// Rotates the pairs (i, i + count).
template <class T>
void rotate_halves(const T* x, T* out, Angles angles) {
  for_vectors(angles.count, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    const Floats cos = load(angles.cos + start, extent);
    const Floats sin = load(angles.sin + start, extent) * angles.direction;
    const Floats first = load(x + start, extent);
    const Floats second = load(x + angles.count + start, extent);
    store(out + start, fma(first, cos, -(second * sin)), extent);
    store(out + angles.count + start, fma(second, cos, first * sin), extent);
  });
}

// Rotates the pairs (2i, 2i + 1).
template <class T>
void rotate_neighbours(const T* x, T* out, Angles angles) {
  for_vectors(2 * angles.count, [=](int64_t start, auto extent) FASTLM_LAMBDA {
    const Part pairs = {int(min<int64_t>(lanes / 2, angles.count - start / 2))};
    const Floats cos = load(angles.cos + start / 2, pairs);
    const Floats sin = load(angles.sin + start / 2, pairs) * angles.direction;
    const Floats values = load(x + start, extent);
    store(out + start, fma(values, zip<0>(cos, cos), swap_lanes<1>(values) * zip<0>(-sin, sin)), extent);
  });
}

double copy_cycles(const Tensor& x) {
  return double(x.shape[0]) * x.shape[1] * x.shape[2] * (10 + 4.0 * x.shape[3] / lanes);
}

Plan plan(const RotaryCall& call, int) {
  return {copy_cycles(call.x)};
}

void run(const RotaryCall& call, const Worker& worker) {
  const int64_t heads = call.x.shape[1];
  const int64_t length = call.x.shape[2];
  const int64_t pairs = call.cos.shape[2];
  const int64_t unrotated = call.x.shape[3] - 2 * pairs;
  // Where a head's tokens lie together, runs of them keep the reading in order.
  const int64_t run_length = call.x.stride[2] < call.x.stride[1] || heads == 1 ? 32 : 1;
  const int64_t runs = divide_up(length, run_length);
  const Range pieces = share(worker, call.x.shape[0] * runs * heads);
  with_type(call.x.dtype, [&]<class T>(T) {
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      const int64_t sequence = piece / heads / runs;
      const int64_t first = piece / heads % runs * run_length;
      const int64_t head = piece % heads;
      for (int64_t position = first; position < min(first + run_length, length); ++position) {
        const Angles angles = {call.cos.at<const float>(sequence, position),
                               call.sin.at<const float>(sequence, position), pairs,
                               call.inverse ? -1.0f : 1.0f};
        const T* x = call.x.at<const T>(sequence, head, position);
        T* out = call.out.at<T>(sequence, head, position);
        if (call.interleaved) {
          rotate_neighbours(x, out, angles);
        } else {
          rotate_halves(x, out, angles);
        }
        if (unrotated) convert_row(out + 2 * pairs, x + 2 * pairs, unrotated);
      }
    }
  });
}

template <class T>
void append_token(const CacheAppendCall& call, int64_t sequence, int64_t token) {
  const CacheUpdate& update = call.update;
  const int64_t size = call.q.shape[3];
  const int64_t position = *call.key_lengths.at<const int32_t>(sequence) - call.q.shape[2] + token;
  const int64_t rotated_heads = update.cos ? call.q.shape[1] : 0;
  if (position < 0) {
    for (int64_t head = 0; head < rotated_heads; ++head) {
      fill_zeros(call.rotated_q.at<T>(sequence, head, token), size);
    }
    return;
  }

  const Angles angles = {update.cos.at<const float>(position), update.sin.at<const float>(position), size / 2,
                         1};
  for (int64_t head = 0; head < rotated_heads; ++head) {
    rotate_halves(call.q.at<const T>(sequence, head, token), call.rotated_q.at<T>(sequence, head, token),
                  angles);
  }

  const int64_t page_size = call.k_cache.shape[2];
  const int64_t page =
      call.page_table ? *call.page_table.at<const int32_t>(sequence, position / page_size) : sequence;
  for (int64_t head = 0; head < call.k_cache.shape[1]; ++head) {
    const T* key = update.k.at<const T>(sequence, head, token);
    T* key_slot = call.k_cache.at<T>(page, head, position % page_size);
    if (update.cos) {
      rotate_halves(key, key_slot, angles);
    } else {
      convert_row(key_slot, key, size);
    }
    convert_row(call.v_cache.at<T>(page, head, position % page_size),
                update.v.at<const T>(sequence, head, token), call.v_cache.shape[3]);
  }
}

Plan plan(const CacheAppendCall& call, int) {
  return {copy_cycles(call.q) + 2 * copy_cycles(call.update.k)};
}

void run(const CacheAppendCall& call, const Worker& worker) {
  const int64_t length = call.q.shape[2];
  const Range tokens = share(worker, call.q.shape[0] * length);
  with_type(call.q.dtype, [&]<class T>(T) {
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      append_token<T>(call, token / length, token % length);
    }
  });
}

}  // namespace

extern constinit const Kernel<RotaryCall> rotary = {plan, run};
extern constinit const Kernel<CacheAppendCall> cache_append = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
