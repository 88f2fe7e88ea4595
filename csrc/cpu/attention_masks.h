// Which keys of a block each row sees. The window, both masks and a bias of -inf all end as one bit a score,
// so that whatever hides a tile of rows from a stretch of keys spares the arithmetic on them.
#pragma once

#include "cpu/attention_tasks.h"

namespace fastlm::cpu::FASTLM_ISA {

// Which keys of the panel that starts at `first` lie in the range.
FASTLM_INLINE uint32_t panel_bits(Range keys, int first) {
  const auto before = [=](int64_t key) FASTLM_LAMBDA {
    return (uint64_t{1} << max<int64_t>(0, min<int64_t>(key - first, panel_width))) - 1;
  };
  return before(keys.end) & ~before(keys.begin);
}

// A bit for each key of a block, and a word for each panel.
struct KeySet {
  static constexpr int word_count = block_keys / panel_width;
  uint32_t words[word_count] = {};

  static KeySet between(Range keys) {
    KeySet set;
    for (int word = 0; word < word_count; ++word) set.words[word] = panel_bits(keys, word * panel_width);
    return set;
  }

  FASTLM_INLINE void operator&=(const KeySet other) {
    for (int word = 0; word < word_count; ++word) words[word] &= other.words[word];
  }

  FASTLM_INLINE void operator|=(const KeySet other) {
    for (int word = 0; word < word_count; ++word) words[word] |= other.words[word];
  }

  bool operator==(const KeySet&) const = default;

  // The word of the panel that holds `key`.
  uint32_t panel(unsigned key) const { return words[key / panel_width]; }

  // The shortest stretch of whole panels that holds the set.
  Range panels() const {
    Range keys = {block_keys, 0};
    for (int key = 0; key < block_keys; key += panel_width) {
      if (panel(key)) keys = {min<int64_t>(keys.begin, key), key + panel_width};
    }
    return keys;
  }
};

// Copies `count` values, and fills the rest of a block with zeros.
template <class T>
FASTLM_INLINE void gather_block(T* to, const T* from, int64_t stride, int count) {
  if (stride == 1) {
    convert_row(to, from, count);
  } else {
    for (int key = 0; key < count; ++key) to[key] = from[key * stride];
  }
  fill_zeros(to + count, block_keys - count);
}

// Which of `count` booleans are true.
inline KeySet read_mask(const uint8_t* mask, int64_t stride, int count) {
  uint8_t gathered[block_keys];
  if (stride != 1 || count < block_keys) {
    gather_block(gathered, mask, stride, count);
    mask = gathered;
  }
  KeySet set;
  for (int key = 0; key < block_keys; key += 64)
    store_bytes(set.words + key / panel_width, nonzero_bits(mask + key));
  return set;
}

struct Block {
  int first_key;  // within its sequence
  int keys;
};

// A row's bias for a whole block, in float32: in place if it lies so, else in `scratch`.
inline const float* read_bias(const Tensor& bias, int64_t batch, const Row& row, Block block,
                              float* scratch) {
  const float* result = scratch;
  with_type(bias.dtype, [&]<class T>(T) {
    const int64_t stride = bias.stride[3];
    const T* values = bias.at<const T>(batch, row.head, row.query) + block.first_key * stride;
    T gathered[block_keys];
    if (stride != 1 || block.keys < block_keys) {
      gather_block(gathered, values, stride, block.keys);
      values = gathered;
    } else if constexpr (std::is_same_v<T, float>) {
      result = values;
      return;
    }
    convert_row(scratch, values, block_keys);
  });
  return result;
}

inline KeySet not_minus_infinity(const float* bias) {
  KeySet set;
  for (int word = 0; word < KeySet::word_count; ++word) {
    uint32_t hidden = 0;
    for (int key = 0; key < panel_width; key += lanes) {
      hidden |= greater_bits(splat(-largest_float), load(bias + panel_width * word + key)) << key;
    }
    set.words[word] = ~hidden;
  }
  return set;
}

struct TileView {
  Range keys;     // whole panels of the block; the tile sees nothing outside them
  KeySet by_all;  // the keys that each of its rows sees
};

// What the rows of one task see of one block.
class Visibility {
 public:
  Visibility(Arena& arena, const AttentionOptions& options, int64_t most_rows)
      : options_(options),
        has_dense_(options.mask || options.bias),
        of_row_(arena.take<KeySet>(has_dense_ ? most_rows : 0)),
        of_tile_(arena.take<TileView>(most_rows / tile_rows)) {}

  // Returns the keys that any row sees.
  KeySet survey(const Task& task, const Row* rows, Block block) {
    block_ = block;
    present_ = options_.key_mask ? read_mask(options_.key_mask.at<const uint8_t>(task.batch, block.first_key),
                                             1, block.keys)
                                 : KeySet::between({0, block.keys});
    KeySet seen;
    for (int64_t first = 0; first < task.rows.size(); first += tile_rows) {
      const int64_t end = min(first + tile_rows, task.rows.size());
      KeySet by_any = shown(rows[first].position, rows[end - 1].position);
      KeySet by_all = shown(rows[end - 1].position, rows[first].position);
      if (has_dense_ && by_any != KeySet()) {
        const bool all_alike = by_any == by_all;
        const KeySet alike = by_any;
        by_any = {};
        for (int64_t index = first; index < end; ++index) {
          of_row_[index] = all_alike ? alike : shown(rows[index].position, rows[index].position);
          apply_dense(task.batch, rows[index], of_row_[index]);
          by_any |= of_row_[index];
          by_all &= of_row_[index];
        }
      }
      of_tile_[first / tile_rows] = {by_any.panels(), by_all};
      seen |= by_any;
    }
    return seen;
  }

  const TileView& tile(int64_t first_row) const { return of_tile_[first_row / tile_rows]; }

  // Which keys of the panel that starts at `key` a row sees.
  FASTLM_INLINE uint32_t panel(int64_t index, const Row& row, int key) const {
    if (has_dense_) return of_row_[index].panel(key);
    return present_.panel(key) & panel_bits(window(row.position, row.position), key);
  }

 private:
  // Counted from the block's first key.
  FASTLM_INLINE Range window(int64_t first_position, int64_t last_position) const {
    return window_keys(options_, block_.keys, first_position - block_.first_key,
                       last_position - block_.first_key);
  }

  KeySet shown(int first_position, int last_position) const {
    const Range keys = window(first_position, last_position);
    if (keys.empty()) return {};
    KeySet set = present_;
    if (keys.size() < block_.keys) set &= KeySet::between(keys);
    return set;
  }

  void apply_dense(int64_t batch, const Row& row, KeySet& visible) const {
    if (options_.mask) {
      const int64_t stride = options_.mask.stride[3];
      const uint8_t* mask = options_.mask.at<const uint8_t>(batch, row.head, row.query);
      visible &= read_mask(mask + block_.first_key * stride, stride, block_.keys);
    }
    if (options_.bias) {
      float scratch[block_keys];
      visible &= not_minus_infinity(read_bias(options_.bias, batch, row, block_, scratch));
    }
  }

  const AttentionOptions& options_;
  const bool has_dense_;
  KeySet* const of_row_;  // only with a mask or a bias
  TileView* const of_tile_;
  Block block_;
  KeySet present_;  // within the sequence, and not padding
};

}  // namespace fastlm::cpu::FASTLM_ISA
