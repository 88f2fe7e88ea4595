// Which keys of a block each row sees. The window, both masks and a bias of -inf all end as one bit a score,
// so that whatever hides a tile of rows from a stretch of keys spares the arithmetic on them.
#pragma once

#include "cpu/attention_tasks.h"

namespace fastlm::cpu::FASTLM_ISA {

// A bit for each key of a block, and a word for each panel.
struct KeySet {
  static constexpr int word_count = block_keys / panel_width;
  uint32_t words[word_count] = {};

  static FASTLM_INLINE KeySet between(Range keys) {
    KeySet set;
    for (int word = 0; word < word_count; word += lanes) {
      const auto before = [&](int64_t key) FASTLM_LAMBDA {
        const int within = max<int64_t>(0, min<int64_t>(key, block_keys));
        const Ints count = max(Ints{}, within - panel_width * (word + lane_numbers()));
        return count >= panel_width ? ~Words{} : ~(~Words{} << Words(count & 31));
      };
      const Words bits = before(keys.end) & ~before(keys.begin);
      __builtin_memcpy(set.words + word, &bits, min(lanes, word_count) * sizeof(uint32_t));
    }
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
  bool sees_all;  // whether each of its rows sees all of those
};

class Visibility {
 public:
  Visibility(Arena& arena, int64_t most_rows)
      : of_row(arena.take<KeySet>(most_rows)), of_tile(arena.take<TileView>(most_rows / tile_rows)) {}

  // Fills in of_tile, and of_row in the tiles that need it. Returns the keys that any row sees.
  KeySet survey(const AttentionOptions& options, const Task& task, const Row* rows, Block block) const {
    KeySet present = KeySet::between({0, block.keys});
    if (options.key_mask) {
      present = read_mask(options.key_mask.at<const uint8_t>(task.batch, block.first_key), 1, block.keys);
    }
    const auto shown = [&](int64_t first_position, int64_t last_position) FASTLM_LAMBDA {
      const Range keys = window_keys(options, task.keys, first_position, last_position);
      KeySet set = KeySet::between({keys.begin - block.first_key, keys.end - block.first_key});
      set &= present;
      return set;
    };

    const KeySet whole = KeySet::between({0, block_keys});
    const bool has_dense = options.mask || options.bias;
    KeySet seen;
    for (int64_t first = 0; first < task.rows.size(); first += tile_rows) {
      const int64_t end = min(first + tile_rows, task.rows.size());
      KeySet by_all = shown(rows[end - 1].position, rows[first].position);
      if (!has_dense && by_all == whole) {
        of_tile[first / tile_rows] = {{0, block_keys}, true};
        seen = whole;
        continue;
      }
      KeySet by_any = shown(rows[first].position, rows[end - 1].position);
      const bool window_decides = !has_dense && by_all == KeySet::between(by_any.panels());
      if (!window_decides && by_any != KeySet()) {
        by_any = {};
        for (int64_t index = first; index < end; ++index) {
          of_row[index] = shown(rows[index].position, rows[index].position);
          apply_dense(options, task.batch, rows[index], block, of_row[index]);
          by_any |= of_row[index];
          by_all &= of_row[index];
        }
      }
      const Range keys = by_any.panels();
      of_tile[first / tile_rows] = {keys, by_all == KeySet::between(keys)};
      seen |= by_any;
    }
    return seen;
  }

  KeySet* const of_row;
  TileView* const of_tile;

 private:
  static void apply_dense(const AttentionOptions& options, int64_t batch, const Row& row, Block block,
                          KeySet& visible) {
    if (options.mask) {
      const int64_t stride = options.mask.stride[3];
      const uint8_t* mask = options.mask.at<const uint8_t>(batch, row.head, row.query);
      visible &= read_mask(mask + block.first_key * stride, stride, block.keys);
    }
    if (options.bias) {
      float scratch[block_keys];
      visible &= not_minus_infinity(read_bias(options.bias, batch, row, block, scratch));
    }
  }
};

}  // namespace fastlm::cpu::FASTLM_ISA
