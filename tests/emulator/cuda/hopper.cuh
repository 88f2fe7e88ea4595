// Stands in for csrc/cuda/hopper.cuh. Copies and products end at once, and rows are not permuted.
#pragma once

#include "cuda/platform.cuh"

#define FASTLM_HOPPER

namespace fastlm::cuda {

struct TileMap {
  Tensor tensor;
  int rows;
};

inline TileMap map_tiles(const Tensor& tensor, int rows, Stream) {
  return {tensor, rows};
}

struct PhaseBarrier {
  int8_t arrivals, missing, parity;
  int32_t bytes;

  void initialise(int count) { *this = {int8_t(count), int8_t(count), 0, 0}; }
  void arrive() { arrive_expecting(0); }

  void arrive_expecting(int expected) {
    --missing;
    add_bytes(expected);
  }

  void add_bytes(int count) {
    bytes += count;
    if (missing || bytes) return;
    missing = arrivals;
    parity ^= 1;
    emulator::wake(this);
  }

  void wait(int phase) {
    while (parity == (phase & 1)) emulator::sleep(this);
  }
};

inline void copy_panel(void* panel, const TileMap& map, int batch, int head, int first_row, int first_column,
                       PhaseBarrier& barrier) {
  const Tensor& tensor = map.tensor;
  if ((static_cast<char*>(panel) - static_cast<char*>(emulator::shared_memory())) % 1024) {
    emulator::fail("a panel is misaligned");
  }
  memset(panel, 0, 128 * map.rows);
  const int64_t columns = std::min<int64_t>(tensor.shape[3] - first_column, 64);
  for (int row = 0; row < map.rows && first_row + row < tensor.shape[2] && columns > 0; ++row) {
    const uint16_t* source = tensor.at<uint16_t>(batch, head, first_row + row) + first_column;
    memcpy(static_cast<uint16_t*>(panel) + 64 * row, source, 2 * columns);
  }
  barrier.add_bytes(-128 * map.rows);
}

using emulator::barrier_arrive, emulator::barrier_wait;

inline void prefetch_map(const TileMap&) {}
inline void publish_shared() {}
inline void begin_products() {}
inline void end_products() {}
inline void pin(auto&) {}
template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}
template <int>
void await_products(auto&) {}

template <class T>
struct TilePlace {
  const T* start;
  int panel_elements;

  TilePlace(const T* start, int panel_elements) : start(start), panel_elements(panel_elements) {}
  TilePlace at(int offset) const { return {start + offset, panel_elements}; }
  const T* element(int row, int column) const {
    return start + column / 64 * panel_elements + row * 64 + column % 64;
  }
};

// Gives this lane's sums from left(row, depth) and right(column, depth), where `row` is 0 or 1.
template <int kCount>
void add_products(float (&sums)[kCount], auto left, auto right) {
  float rows[2][16];
  for (int index = 0; index < 32; ++index) rows[index / 16][index % 16] = left(index / 16, index % 16);
  for (int index = 0; index < kCount / 2; ++index) {
    const int column = index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2;
    for (int depth = 0; depth < 16; ++depth) {
      const float value = right(column, depth);
      sums[index / 2 * 4 + index % 2] += rows[0][depth] * value;
      sums[index / 2 * 4 + 2 + index % 2] += rows[1][depth] * value;
    }
  }
}

// NVIDIA's own conversions are too slow for products of this size.
template <class T>
float widen(const T* element) {
  if constexpr (std::is_same_v<T, __half>) {
    return *reinterpret_cast<const _Float16*>(element);
  } else {
    return std::bit_cast<float>(uint32_t{*reinterpret_cast<const uint16_t*>(element)} << 16);
  }
}

template <class T, bool kAdd>
void product_with_transpose(float (&sums)[64], TilePlace<T> left, TilePlace<T> right) {
  if (!kAdd) std::ranges::fill(sums, 0);
  const int upper = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  add_products(
      sums, [&](int row, int depth) { return widen(left.element(upper + 8 * row, depth)); },
      [&](int column, int depth) { return widen(right.element(column, depth)); });
}

template <class T, int kCount>
void product_from_registers(float (&sums)[kCount], const uint32_t (&left)[4], TilePlace<T> right) {
  const auto lanes = exchange(std::bit_cast<std::array<uint16_t, 8>>(left));
  const auto from_lane = [&](int row, int depth) {
    const auto elements = lanes(threadIdx.x / 4 * 4 + depth % 8 / 2);
    return widen(reinterpret_cast<const T*>(&elements[depth / 8 * 4 + 2 * row + depth % 2]));
  };
  add_products(sums, from_lane, [&](int column, int depth) { return widen(right.element(depth, column)); });
}

}  // namespace fastlm::cuda
