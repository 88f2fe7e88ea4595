// Lays a block of keys and values out as panels, from wherever their rows lie. A key that no row sees is read
// as zeros, so whatever its memory holds cannot reach a result.
#pragma once

#include "cpu/attention_masks.h"

namespace fastlm::cpu::FASTLM_ISA {

using ShortPairs = uint16_t __attribute__((vector_size(4 * lanes)));

// Stored is the type of the panels.
template <class Stored>
class BlockPanels {
 public:
  BlockPanels(Arena& arena, const AttentionCall& call)
      : key_depth(round_up(call.k.shape[3], depth_step)),
        value_width(round_up(call.v.shape[3], panel_width)),
        keys(arena.take<Stored>(block_keys * key_depth)),
        values(arena.take<Stored>(block_keys * value_width)),
        call_(call),
        zeros_(arena.take<float>(max(key_depth, value_width))) {
    if (zeros_) fill_zeros(zeros_, max(key_depth, value_width));
  }

  void fill(const Task& task, Block block, const KeySet& seen) const {
    with_type(call_.q.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Operand<T>, Stored>) fill<T>(task, block, seen);
    });
  }

  const int64_t key_depth, value_width;
  Stored* const keys;    // a panel for each panel_width keys, key_depth deep
  Stored* const values;  // a panel for each panel_width columns, block_keys deep

 private:
  // Elements in a vector of Stored.
  static constexpr int per_vector = sizeof(Words) / sizeof(Stored);

  template <class T>
  void fill(const Task& task, Block block, const KeySet& seen) const {
    const Range range = seen.panels();
    const T* key_rows[block_keys];
    const T* value_rows[block_keys];
    locate(task, block, seen, key_rows, value_rows);
    for (int key = range.begin; key < range.end; key += lanes) {
      transpose_keys(key_rows + key, keys + key / panel_width * panel_width * key_depth +
                                         panel_index<Stored>(0, key % panel_width));
      copy_values(value_rows + key, values + key * panel_width);
    }
  }

  template <class T>
  void locate(const Task& task, Block block, const KeySet& seen, const T** key_rows,
              const T** value_rows) const {
    const Tensor& k = call_.k;
    const Tensor& v = call_.v;
    const Tensor& table = call_.options.page_table;
    for (int key = 0; key < block.keys;) {
      const int index = task.first_key + block.first_key + key;
      const int page_size = k.shape[2];
      const int64_t page = table ? *table.at<const int32_t>(task.sequence, index / page_size) : task.batch;
      const int slot = index % page_size;
      const T* key_row = k.at<const T>(page, task.kv_head, slot);
      const T* value_row = v.at<const T>(page, task.kv_head, slot);
      const int run = min(block.keys - key, page_size - slot);
      for (int64_t step = 0; step < run; ++step) {
        key_rows[key + step] = key_row + step * k.stride[2];
        value_rows[key + step] = value_row + step * v.stride[2];
      }
      key += run;
    }
    const Range range = seen.panels();
    for (int first = range.begin; first < range.end; first += 32) {
      for (uint32_t hidden = ~seen.from(first); hidden; hidden &= hidden - 1) {
        const int key = first + __builtin_ctz(hidden);
        key_rows[key] = value_rows[key] = reinterpret_cast<const T*>(zeros_);
      }
    }
  }

  // One vector of Stored from a row, and zeros beyond its end.
  template <class T, class Extent>
  static FASTLM_INLINE Words read(const T* from, Extent extent) {
    if constexpr (std::is_same_v<Stored, float>) {
      return Words(load(from, extent));
    } else if constexpr (std::is_same_v<Extent, Whole>) {
      return load_bytes<Words>(from);
    } else {
      return load_first_bytes<Words>(from, extent.count * sizeof(T));
    }
  }

  // Calls body(start, extent) for each vector of Stored in a row of `size`, padded to `padded`.
  template <class Body>
  static FASTLM_INLINE void for_padded(int64_t size, int64_t padded, Body body) {
    int64_t start = 0;
    for (; start + per_vector <= size; start += per_vector) body(start, Whole());
    for (; start < padded; start += per_vector) body(start, Part{int(max<int64_t>(size - start, 0))});
  }

  // `lanes` keys become as many columns. A pair of bfloat16 moves as one word.
  template <class T>
  void transpose_keys(const T* const* rows, Stored* columns) const {
    for_padded(call_.k.shape[3], key_depth, [=](int64_t depth, auto extent) FASTLM_LAMBDA {
      Words square[lanes];
#pragma GCC unroll 16
      for (int row = 0; row < lanes; ++row) square[row] = read(rows[row] + depth, extent);
      transpose(square);
      Words* to = reinterpret_cast<Words*>(columns + depth * panel_width);
#pragma GCC unroll 16
      for (int row = 0; row < lanes; ++row) store_bytes(to + row * panel_width / lanes, square[row]);
    });
  }

  // `lanes` values become as many depths of each panel.
  template <class T>
  void copy_values(const T* const* rows, Stored* depths) const {
    const int64_t size = call_.v.shape[3];
    const int64_t padded = value_width;
    for (int row = 0; row < lanes; row += 2) {
      const T* even_row = rows[row];
      const T* odd_row = rows[row + 1];
      for_padded(size, padded, [=](uint64_t column, auto extent) FASTLM_LAMBDA {
        const Words even = read(even_row + column, extent);
        const Words odd = read(odd_row + column, extent);
        Stored* to = depths + (column / panel_width * block_keys + row) * panel_width + column % panel_width;
        if constexpr (std::is_same_v<Stored, float>) {
          store_bytes(to, even);
          store_bytes(to + panel_width, odd);
        } else {
          static_assert(per_vector == panel_width);
          store_bytes(to, zip<0>(ShortPairs(even), ShortPairs(odd)));
          store_bytes(to + panel_width, zip<1>(ShortPairs(even), ShortPairs(odd)));
        }
      });
    }
  }

  const AttentionCall& call_;
  float* const zeros_;
};

}  // namespace fastlm::cpu::FASTLM_ISA
