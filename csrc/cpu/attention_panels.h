// Lays a block of keys and values out as panels, from wherever their rows lie. A key that no row sees is read
// as zeros, so whatever its memory holds cannot reach a result.
#pragma once

#include "cpu/attention_masks.h"

namespace fastlm::cpu::FASTLM_ISA {

// Stored is the type of the panels.
template <class Stored>
class BlockPanels {
  // A Triple is laid out as float32 first, and then split.
  static constexpr bool staged = std::is_same_v<Stored, Triple>;
  using Laid = std::conditional_t<staged, float, Stored>;

 public:
  BlockPanels(Arena& arena, const AttentionCall& call)
      : key_depth(round_up(call.k.shape[3], depth_step)),
        value_width(round_up(call.v.shape[3], panel_width)),
        call_(call),
        key_panels_(arena.take<Stored>(block_keys * key_depth)),
        value_panels_(arena.take<Stored>(block_keys * value_width)),
        zeros_(arena.take<float>(max(key_depth, value_width))) {
    if (zeros_) fill_zeros(zeros_, max(key_depth, value_width));
  }

  // Finds the rows of a block. Its panels are laid out when they are first asked for.
  void open(const Task& task, Block block, const KeySet& seen) {
    range_ = seen.panels();
    // With one tile of rows a panel is read once, and all take turns in one place, which stays in the cache.
    keeps_panels_ = task.rows.size() > tile_rows;
    laid_keys_ = 0;
    laid_columns_ = 0;
    locate(task, call_.k, block.first_key, range_, keys_);
    locate(task, call_.v, block.first_key, range_, values_);
    locate(task, call_.k, block.first_key + block_keys, {0, block_keys}, next_keys_);
    for (int first = range_.begin; first < range_.end; first += panel_width) {
      for (uint32_t hidden = ~seen.panel(first); hidden; hidden &= hidden - 1) {
        const int key = first + __builtin_ctz(hidden);
        keys_[key] = values_[key] = zeros_;
      }
    }
    const int element_bytes = size_of(call_.k.dtype);
    values_ahead_ = {values_ + range_.begin, unsigned(range_.size()), int(call_.v.shape[3]) * element_bytes,
                     int(key_depth)};
    keys_ahead_ = {next_keys_, block_keys, int(call_.k.shape[3]) * element_bytes, int(value_width)};
  }

  // The panel of the keys from `key` on, key_depth deep.
  const Stored* key_panel(int key) {
    Stored* panel = key_panels_ + (keeps_panels_ ? key * key_depth : 0);
    const uint32_t bit = 1 << key / panel_width;
    if (!(laid_keys_ & bit)) with_source_type([&]<class T>(T) { lay_keys<T>(key, panel); });
    laid_keys_ |= bit;
    return panel;
  }

  // The panel of the values' columns from `column` on, block_keys deep. They must be asked for in order.
  const Stored* value_panel(int64_t column) {
    Stored* panel = value_panels_ + (keeps_panels_ ? column * block_keys : 0);
    if (column >= laid_columns_) with_source_type([&]<class T>(T) { lay_values<T>(column, panel); });
    laid_columns_ = max(laid_columns_, column + panel_width);
    return panel;
  }

  const int64_t key_depth, value_width;

 private:
  static constexpr int per_vector = sizeof(Words) / sizeof(Laid);
  static constexpr int rows_a_pace = 4;  // how often the prefetching catches up

  // Prefetches a list of rows, from several places in it at once. Asking for a few lines at a time lets them
  // arrive while the core works; many at once would stall it.
  struct RowsAhead {
    const void* const* rows;
    unsigned count;  // a multiple of memory_streams
    int row_bytes;
    int pace;  // one row is asked for whenever this many elements have been read

    unsigned asked = 0;
    int due = 0;

    FASTLM_INLINE void advance(int elements) {
      for (due += elements; due > 0 && asked < count; due -= pace, ++asked) {
        const unsigned row = asked % memory_streams * (count / memory_streams) + asked / memory_streams;
        prefetch_bytes(rows[row], row_bytes);
      }
    }
  };

  template <class Body>
  FASTLM_INLINE void with_source_type(Body body) const {
    with_type(call_.q.dtype, [&]<class T>(T) {
      if constexpr (std::is_same_v<Operand<T>, Laid>) body(T());
    });
  }

  // Points rows[key] at the row of `source` for each key of the range, or at zeros beyond the sequence's end.
  void locate(const Task& task, const Tensor& source, int first_key, Range range, const void** rows) const {
    const Tensor& table = call_.options.page_table;
    const int end = min<int>(range.end, task.keys - first_key);
    const int page_size = source.shape[2];
    const int64_t row_bytes = source.stride[2] * size_of(source.dtype);
    int key = range.begin;
    int entry = (task.first_key + first_key + key) / page_size;
    for (int slot = (task.first_key + first_key + key) % page_size; key < end; slot = 0, ++entry) {
      const int64_t page = table ? *table.at<const int32_t>(task.sequence, entry) : task.batch;
      const int64_t offset =
          page * source.stride[0] + task.kv_head * source.stride[1] + slot * source.stride[2];
      const char* row = static_cast<const char*>(source.data) + offset * size_of(source.dtype);
      for (const int stop = min(end, key + page_size - slot); key < stop; ++key, row += row_bytes)
        rows[key] = row;
    }
    for (; key < range.end; ++key) rows[key] = zeros_;
  }

  // The rows of panel_width keys, from the element `start` on. Their first depth_step elements are one step
  // of a panel, for keys and for values alike.
  struct Square {
    const void* const* rows;
    int64_t start;
  };

  // Laying out keys prefetches their values, and laying out values prefetches the next block's keys.
  template <class T>
  void lay_keys(int key, Stored* panel) {
    RowsAhead ahead = values_ahead_;
    for (int64_t depth = 0; depth < key_depth; depth += depth_step) {
      lay_square<T, transpose_keys<T>>({keys_ + key, depth}, call_.k.shape[3], panel + depth * panel_width,
                                       ahead);
    }
    values_ahead_ = ahead;
  }

  template <class T>
  void lay_values(int64_t column, Stored* panel) {
    RowsAhead ahead = keys_ahead_;
    for (int key = range_.begin; key < range_.end; key += depth_step) {
      lay_square<T, copy_values<T>>({values_ + key, column}, call_.v.shape[3], panel + key * panel_width,
                                    ahead);
    }
    keys_ahead_ = ahead;
  }

  // Rows that end, at `size`, within the square are first copied and padded with zeros.
  template <class T, auto lay>
  static FASTLM_INLINE void lay_square(Square square, int64_t size, Stored* step, RowsAhead& ahead) {
    alignas(cache_line) char padded[panel_width][depth_step * sizeof(T)];
    const void* padded_rows[panel_width];
    if (size - square.start < depth_step) {
      const int bytes = (size - square.start) * sizeof(T);
      fill_zeros(padded, panel_width);
      for (int row = 0; row < panel_width; ++row) {
        const char* from = static_cast<const char*>(square.rows[row]) + square.start * sizeof(T);
        for (int byte = 0; byte < bytes; byte += sizeof(Words)) {
          store_bytes(padded[row] + byte,
                      load_first_bytes<Words>(from + byte, min<int>(sizeof(Words), bytes - byte)));
        }
        padded_rows[row] = padded[row];
      }
      square = {padded_rows, 0};
    }
    if constexpr (staged) {
      alignas(cache_line) float staging[depth_step * panel_width];
      lay(square, staging, ahead);
      split_step(staging, step);
    } else {
      lay(square, step, ahead);
    }
  }

  template <class T>
  static FASTLM_INLINE Words read(Square square, int row, int offset) {
    const T* from = static_cast<const T*>(square.rows[row]) + square.start + offset;
    return std::is_same_v<Laid, float> ? Words(load(from)) : load_bytes<Words>(from);
  }

  // Keys become columns. A pair of bfloat16 moves as one word.
  template <class T>
  static FASTLM_INLINE void transpose_keys(Square square, Laid* step, RowsAhead& ahead) {
#pragma GCC unroll 1
    for (int key = 0; key < panel_width; key += lanes) {
#pragma GCC unroll 1
      for (int depth = 0; depth < depth_step; depth += per_vector) {
        Words words[lanes];
#pragma GCC unroll 16
        for (int lane = 0; lane < lanes; ++lane) {
          if (lane % rows_a_pace == 0) ahead.advance(rows_a_pace * per_vector);
          words[lane] = read<T>(square, key + lane, depth);
        }
        transpose(words);
        Laid* to = step + panel_index<Laid>(depth, key);
#pragma GCC unroll 16
        for (int lane = 0; lane < lanes; ++lane)
          store_bytes(to + lane * panel_row_bytes / sizeof(Laid), words[lane]);
      }
    }
  }

  template <class T>
  static FASTLM_INLINE void copy_values(Square square, Laid* step, RowsAhead& ahead) {
    using ShortPairs = uint16_t __attribute__((vector_size(sizeof(Words))));
#pragma GCC unroll 1
    for (int key = 0; key < depth_step; key += 2) {
      if (key % rows_a_pace == 0) ahead.advance(rows_a_pace * panel_width);
      for (int column = 0; column < panel_width; column += per_vector) {
        const Words even = read<T>(square, key, column);
        const Words odd = read<T>(square, key + 1, column);
        Laid* to = step + key * panel_width + column;
        if constexpr (std::is_same_v<Laid, float>) {
          store_bytes(to, even);
          store_bytes(to + panel_width, odd);
        } else {
          static_assert(per_vector == panel_width);
          store_bytes(to, zip<0>(ShortPairs(even), ShortPairs(odd)));
          store_bytes(to + panel_width, zip<1>(ShortPairs(even), ShortPairs(odd)));
        }
      }
    }
  }

  const AttentionCall& call_;
  Stored* const key_panels_;
  Stored* const value_panels_;
  float* const zeros_;

  Range range_;  // the whole panels of the block that hold its seen keys
  bool keeps_panels_;
  uint32_t laid_keys_;  // a bit for each panel
  int64_t laid_columns_;
  const void* keys_[block_keys];
  const void* values_[block_keys];
  const void* next_keys_[block_keys];
  RowsAhead values_ahead_, keys_ahead_;
};

}  // namespace fastlm::cpu::FASTLM_ISA
