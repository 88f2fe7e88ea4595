// The scores of a task's rows, a tile and a block of keys at a time. The forward and the backward pass both
// take them from here, and so get the same bits.
#pragma once

#include "common/philox.h"
#include "cpu/attention_panels.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {

struct Tile {
  int64_t first;  // among the task's rows
  int rows;
  Range keys;  // whole panels of the block
};

// Stored is the type that the products read.
template <class Stored>
class Scorer {
  // Weights overwrite the scores that they came from, so that a tile stays in the first-level cache. Wider
  // weights start further left, and padding keeps the rows in different cache sets.
  static constexpr int widest = sizeof(Stored) > sizeof(float) ? sizeof(Stored) : sizeof(float);
  static constexpr int row_bytes = block_keys * widest + (widest == sizeof(float) ? 1 : 3) * cache_line;
  static constexpr int score_offset = block_keys * (widest - sizeof(float)) / sizeof(float);
  static constexpr int score_stride = row_bytes / sizeof(float);

 public:
  static constexpr int weight_stride = row_bytes / sizeof(Stored);
  static constexpr bool coarse = is_coarse<Stored>;

  Scorer(Arena& arena, const AttentionCall& call, int64_t most_rows)
      : panels(arena, call.k, call.v, call.options.page_table),
        rows(arena.take<Row>(most_rows)),
        weights(arena.take<Stored>(tile_rows * weight_stride)),
        unit(is_plain(call.options) ? call.options.scale : 1),
        factor(unit * log2_e),
        call_(call),
        options_(call.options),
        visibility_(arena, call.options, most_rows),
        query_stride_(spread_stride<Stored>(panels.key_depth)),
        queries_(arena.take<Stored>(most_rows * query_stride_)) {}

  void start(const Task& next) {
    task = next;
    Row row = task.row(task.rows.begin);
    for (int64_t index = 0; index < task.rows.size(); ++index) {
      rows[index] = row;
      row = task.after(row);
    }
    const int64_t size = call_.q.shape[3];
    with_type(call_.q.dtype, [&]<class T>(T) {
      for (int64_t index = 0; index < task.rows.size(); ++index) {
        if (index + tile_rows < task.rows.size())
          prefetch_bytes(row_of<const T>(call_.q, index + tile_rows), size * sizeof(T));
        lay_row<Stored>(queries_ + index * query_stride_, row_of<const T>(call_.q, index), size);
      }
    });
  }

  // Where a tensor [B,H,Lq,...] keeps one of the task's rows.
  template <class T>
  FASTLM_INLINE T* row_of(const Tensor& tensor, int64_t index) const {
    return tensor.at<T>(task.batch, rows[index].head, rows[index].query);
  }

  void clear_query(int64_t index) { fill_zeros(queries_ + index * query_stride_, panels.key_depth); }

  // False if no row sees a key of the block.
  bool open(int64_t block_index) {
    const int first_key = block_index * block_keys;
    block = {first_key, min(block_keys, task.keys - first_key)};
    seen = visibility_.survey(task, rows, block);
    if (seen == KeySet()) return false;
    panels.open(task, block, seen);
    return true;
  }

  // Calls body(tile) for each tile of the open block that sees a key.
  template <class Body>
  FASTLM_INLINE void for_tiles(Body body) const {
    for (int64_t first = 0; first < task.rows.size(); first += tile_rows) {
      const Range keys = visibility_.tile(first).keys;
      if (!keys.empty()) body(Tile{first, int(min<int64_t>(tile_rows, task.rows.size() - first)), keys});
    }
  }

  // Hidden scores become -inf. `slopes` [tile_rows][block_keys] may receive the softcap's derivative.
  void score(const Multiplier<Stored>& multiply, const Tile tile, float* slopes = nullptr) {
    multiply_keys(multiply, tile);
    if (!is_plain(options_)) adjust(tile, slopes);
    hide(tile, visibility_.tile(tile.first).by_all);
  }

  // A tile's keys up to the sequence's end. Past that their weights are zero, and a product can stop.
  FASTLM_INLINE int64_t present_keys(const Tile tile) const {
    return min<int64_t>(tile.keys.end, block.keys) - tile.keys.begin;
  }

  // By a row's index in its tile, and then by a key's in the block.
  FASTLM_INLINE float* row_scores(int index) const {
    return reinterpret_cast<float*>(weights) + score_offset + index * score_stride;
  }
  FASTLM_INLINE Stored* row_weights(int index) const { return weights + index * weight_stride; }

  // What dropout multiplies each of a row's weights by, as AttentionOptions in fastlm/options.py defines it.
  void dropout_factors(const Tile tile, int index, float* factors) const {
    const Row row = rows[tile.first + index];
    const uint64_t seed = *options_.dropout_seed.at<const int64_t>();
    const uint32_t query = row.query - task.first_query;
    const uint32_t stream = task.sequence * call_.q.shape[1] + row.head;
    const uint32_t threshold = options_.dropout_p * 0x1p32;
    const float boost = 1 / (1 - options_.dropout_p);
    const uint32_t first_quad = block.first_key / 4;
    const int begin = tile.keys.begin / 4, end = tile.keys.end / 4;
#pragma omp simd
    for (int quad = begin; quad < end; ++quad)
      dropout_quad(seed, first_quad + quad, query, stream, threshold, boost, factors + 4 * quad);
  }

  BlockPanels<Stored> panels;
  Row* const rows;
  Stored* const weights;
  const float unit;    // a score times this is its true value
  const float factor;  // a weight is 2**((score - largest) * factor)
  Task task;
  Block block;
  KeySet seen;  // by any row

 private:
  // Plain scores stay unscaled: their positive scale is folded into the exponential's factor.
  static bool is_plain(const AttentionOptions& options) {
    return options.scale > 0x1p-60f && options.scale < 0x1p60f && options.softcap == 0 && !options.bias &&
           !options.alibi_slopes;
  }

  static FASTLM_INLINE void dropout_quad(uint64_t seed, uint32_t quad, uint32_t query, uint32_t stream,
                                         uint32_t threshold, float boost, float* factors) {
    const PhiloxWords random = philox(seed, {{quad, query, stream, 0}});
    for (int word = 0; word < 4; ++word) factors[word] = random.word[word] >= threshold ? boost : 0;
  }

  void multiply_keys(const Multiplier<Stored>& multiply, const Tile tile) {
    if constexpr (!has_amx) {
      if (multiplies_in_place(task.rows.size())) {
        return panels.multiply_keys({.left = queries_,
                                     .left_stride = query_stride_,
                                     .result = row_scores(0) + tile.keys.begin,
                                     .result_stride = score_stride,
                                     .rows = tile.rows});
      }
    }
    for (int key = tile.keys.begin; key < tile.keys.end; key += panel_width) {
      multiply(Product<Stored, Stored>{.left = queries_ + tile.first * query_stride_,
                                       .left_stride = query_stride_,
                                       .panel = panels.key_panel(key),
                                       .result = row_scores(0) + key,
                                       .result_stride = score_stride,
                                       .rows = tile.rows,
                                       .depth = call_.q.shape[3]});
    }
  }

  // The scale, softcap, bias and ALiBi.
  void adjust(const Tile tile, float* slopes) const {
    const float softcap = options_.softcap;
    const float scale = softcap ? options_.scale / softcap : options_.scale;
    const Tensor& alibi = options_.alibi_slopes;
    for (int index = 0; index < tile.rows; ++index) {
      const Row row = rows[tile.first + index];
      float* scores = row_scores(index);
      float scratch[block_keys];
      const float* bias = options_.bias ? read_bias(options_.bias, task.batch, row, block, scratch) : nullptr;
      const float slope = alibi ? *alibi.at<const float>(task.sequence, row.head) : 0;
      const Ints offsets = lane_numbers() + (block.first_key - row.position);
      for (int key = tile.keys.begin; key < tile.keys.end; key += lanes) {
        Floats x = load(scores + key) * scale;
        if (softcap) {
          x = tanh(x);
          if (slopes) store(slopes + index * block_keys + key, fma(-x, x, splat(1)));
          x *= softcap;
        }
        if (bias) x += load(bias + key);
        if (slope) x = fma(abs(__builtin_convertvector(offsets + key, Floats)), splat(-slope), x);
        store(scores + key, x);
      }
    }
  }

  void hide(const Tile tile, const KeySet& seen_by_all) const {
    for (int first = tile.keys.begin; first < tile.keys.end; first += panel_width) {
      if (seen_by_all.panel(first) == ~uint32_t{0}) continue;
      for (int index = 0; index < tile.rows; ++index) {
        const uint32_t bits = visibility_.panel(tile.first + index, rows[tile.first + index], first);
        float* scores = row_scores(index) + first;
        for (int key = 0; key < panel_width; key += lanes) {
          store(scores + key, select(bits >> key, load(scores + key), splat(-infinity)));
        }
      }
    }
  }

  const AttentionCall& call_;
  const AttentionOptions& options_;
  Visibility visibility_;
  const int64_t query_stride_;
  Stored* const queries_;
};

// Calls body(Stored()). Triples pay only when many rows share the cost of splitting a key. A cached call
// never takes them, since its bits must not depend on how many queries it has.
template <class Body>
void with_stored_type(const AttentionCall& call, Body body) {
  if (multiplies_bfloat16 && call.q.dtype == DType::bfloat16) return body(Operand<BFloat16>());
  const bool many_rows =
      !call.options.key_lengths && (call.options.query_starts || call.q.shape[2] >= tile_rows);
  if (many_rows) return body(std::conditional_t<has_amx, Triple, float>());
  body(float());
}

// A rough guess at the forward pass's cycles, for a Plan.
inline double attention_cycles(const AttentionCall& call, const Schedule& schedule) {
  const AttentionOptions& options = call.options;
  const double keys = min<int64_t>(options.max_keys, int64_t{options.left} + options.right + 1);
  const double rows = double(call.q.shape[0]) * call.q.shape[1] * call.q.shape[2];
  const double sizes = call.q.shape[3] + call.v.shape[3];
  return rows * (200 + keys * (0.5 + sizes / product_rate(call.q.dtype))) + schedule.tasks * keys * sizes / 4;
}

}  // namespace fastlm::cpu::FASTLM_ISA
