// softmax(scores) @ v, in memory linear in the length.
//
// A thread owns a task (attention_tasks.h). For each block of keys it lays out the keys and values once, and
// then takes its rows a tile at a time through two products with the exponentials between. Many rows are
// bound by arithmetic, and a few by reading the keys.
//
// Each block's softmax is taken alone, and the blocks are merged in order. So a row's bits do not depend on
// the other rows, nor on whether one thread takes all its blocks or, in decoding, several share them.
#include "cpu/attention_panels.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

// The softmax of some rows over some keys, not yet divided by its sum. The largest score and the sum stay
// apart: added together, as a log-sum-exp, a huge score would round the sum away.
struct Partials {
  int64_t stride;
  float* largest;  // never -inf, so that a hidden score less this is -inf and not NaN
  float* sums;  // a row is the weighted values, padded to whole panels, and then one vector of summed weights

  Partials(Arena& arena, const AttentionCall& call, int64_t rows)
      : stride(round_up(call.v.shape[3], panel_width) + lanes),
        largest(arena.take<float>(round_up(rows, lanes))),
        sums(arena.take<float>(rows * stride)) {}

  float* row(int64_t index) const { return sums + index * stride; }
  float* weights(int64_t index) const { return row(index + 1) - lanes; }

  void clear(int64_t rows) const {
    for (int64_t index = 0; index < rows; index += lanes) store(largest + index, splat(-largest_float));
    fill_zeros(sums, rows * stride);
  }
};

// Merges `count` rows of `from` into those of `into` that start at `first`.
void merge(const Partials& into, int64_t first, const Partials& from, int count, float factor) {
  const int64_t stride = into.stride;
  for_vectors(count, [&](int64_t start, auto extent) FASTLM_LAMBDA {
    const Floats old_largest = load(into.largest + first + start, extent);
    const Floats new_largest = load(from.largest + start, extent);
    const Floats largest = max(old_largest, new_largest);
    store(into.largest + first + start, largest, extent);
    float old_shares[lanes];
    float new_shares[lanes];
    store(old_shares, exp2((old_largest - largest) * factor));
    store(new_shares, exp2((new_largest - largest) * factor));
    for (int lane = 0; lane < min<int>(lanes, count - start); ++lane) {
      float* sums = into.row(first + start + lane);
      const float* more = from.row(start + lane);
      const Floats old_share = splat(old_shares[lane]);
      const Floats new_share = splat(new_shares[lane]);
      for (int64_t column = 0; column < stride; column += lanes) {
        store(sums + column, fma(load(sums + column), old_share, load(more + column) * new_share));
      }
    }
  });
}

// One thread's work on one task at a time. Stored is the type that the products read.
template <class Stored>
class Attention {
 public:
  Attention(Arena& arena, const AttentionCall& call, const Schedule& schedule)
      : running(arena, call, schedule.most_rows),
        call_(call),
        options_(call.options),
        panels_(arena, call),
        visibility_(arena, call.options, schedule.most_rows),
        latest_(arena, call, tile_rows),
        query_stride_(spread_stride<Stored>(panels_.key_depth)),
        queries_(arena.take<Stored>(schedule.most_rows * query_stride_)),
        rows_(arena.take<Row>(schedule.most_rows)),
        weights_(arena.take<Stored>(tile_rows * weight_stride)),
        scores_(weights_ ? reinterpret_cast<float*>(weights_) + score_offset : nullptr),
        plain_(options_.scale > 0x1p-60f && options_.scale < 0x1p60f && options_.softcap == 0 &&
               !options_.bias && !options_.alibi_slopes),
        unit_(plain_ ? options_.scale : 1),
        factor_(unit_ * log2_e) {}

  void start(const Task& task) {
    task_ = task;
    Row row = task.row(task.rows.begin);
    for (int64_t index = 0; index < task.rows.size(); ++index) {
      rows_[index] = row;
      row = task.after(row);
    }
    const int64_t size = call_.q.shape[3];
    with_type(call_.q.dtype, [&]<class T>(T) {
      const auto query = [&](int64_t index) {
        return call_.q.at<const T>(task.batch, rows_[index].head, rows_[index].query);
      };
      for (int64_t index = 0; index < task.rows.size(); ++index) {
        if (index + tile_rows < task.rows.size()) prefetch_bytes(query(index + tile_rows), size * sizeof(T));
        lay_row<Stored>(queries_ + index * query_stride_, query(index), size);
      }
    });
  }

  void attend(const Multiplier<Stored>& multiply, int64_t block_index, const Partials& into) {
    const int first_key = block_index * block_keys;
    const Block block = {first_key, min(block_keys, task_.keys - first_key)};
    const KeySet seen = visibility_.survey(task_, rows_, block);
    if (seen == KeySet()) return;
    panels_.open(task_, block, seen);
    for (int64_t first = 0; first < task_.rows.size(); first += tile_rows) {
      const TileView& view = visibility_.tile(first);
      if (view.keys.empty()) continue;
      const Tile tile = {first, int(min<int64_t>(tile_rows, task_.rows.size() - first)), view.keys};
      score(multiply, tile);
      if (!plain_) adjust(tile, block);
      hide(tile, view.by_all);
      exponentiate(tile, block);
      weigh_values(multiply, tile);
      merge(into, first, latest_, tile.rows, factor_);
    }
  }

  void absorb(const Partials& block) const { merge(running, 0, block, task_.rows.size(), factor_); }

  void finish() const {
    with_type(call_.q.dtype, [&]<class T>(T) {
      for (int64_t index = 0; index < task_.rows.size(); ++index) finish_row<T>(index);
    });
  }

  const Partials running;

 private:
  static constexpr bool coarse = std::is_same_v<Stored, BFloat16>;
  // Weights overwrite the scores that they came from, so that a tile stays in the first-level cache. Wider
  // weights start further left, and padding keeps the rows in different cache sets.
  static constexpr int widest = sizeof(Stored) > sizeof(float) ? sizeof(Stored) : sizeof(float);
  static constexpr int row_bytes = block_keys * widest + (widest == sizeof(float) ? 1 : 3) * cache_line;
  static constexpr int score_offset = block_keys * (widest - sizeof(float)) / sizeof(float);
  static constexpr int score_stride = row_bytes / sizeof(float);
  static constexpr int weight_stride = row_bytes / sizeof(Stored);

  struct Tile {
    int64_t first;
    int rows;
    Range keys;
  };

  void score(const Multiplier<Stored>& multiply, const Tile tile) {
    for (int key = tile.keys.begin; key < tile.keys.end; key += panel_width) {
      multiply(Product<Stored, Stored>{.left = queries_ + tile.first * query_stride_,
                                       .left_stride = query_stride_,
                                       .panel = panels_.key_panel(key),
                                       .result = scores_ + key,
                                       .result_stride = score_stride,
                                       .rows = tile.rows,
                                       .depth = call_.q.shape[3]});
    }
  }

  // The scale, softcap, bias and ALiBi.
  void adjust(const Tile tile, Block block) const {
    const float softcap = options_.softcap;
    const float scale = softcap ? options_.scale / softcap : options_.scale;
    const Tensor& slopes = options_.alibi_slopes;
    for (int index = 0; index < tile.rows; ++index) {
      const Row row = rows_[tile.first + index];
      float* scores = scores_ + index * score_stride;
      float scratch[block_keys];
      const float* bias =
          options_.bias ? read_bias(options_.bias, task_.batch, row, block, scratch) : nullptr;
      const float slope = slopes ? *slopes.at<const float>(task_.sequence, row.head) : 0;
      const Ints offsets = lane_numbers() + (block.first_key - row.position);
      for (int key = tile.keys.begin; key < tile.keys.end; key += lanes) {
        Floats x = load(scores + key) * scale;
        if (softcap) x = tanh(x) * softcap;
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
        const uint32_t bits = visibility_.panel(tile.first + index, rows_[tile.first + index], first);
        float* scores = scores_ + index * score_stride + first;
        for (int key = 0; key < panel_width; key += lanes) {
          store(scores + key, select(bits >> key, load(scores + key), splat(-infinity)));
        }
      }
    }
  }

  // Turns scores into weights, and fills in the largest score and the summed weights of `latest_`.
  void exponentiate(const Tile tile, Block block) const {
    const int64_t last_position = rows_[tile.first + tile.rows - 1].position;
    const bool last_block =
        window_keys(options_, task_.keys, 0, last_position).end <= block.first_key + block_keys;
    const float factor = factor_;
    for (int index = 0; index < tile.rows; ++index) {
      const float* scores = scores_ + index * score_stride;
      Floats even = splat(-largest_float);
      Floats odd = even;
      for (int key = tile.keys.begin; key < tile.keys.end; key += 2 * lanes) {
        even = max(load(scores + key), even);
        odd = max(load(scores + key + lanes), odd);
      }
      latest_.largest[index] = max_across(max(even, odd))[0];
    }
    for (int index = 0; index < tile.rows; ++index) {
      const float* scores = scores_ + index * score_stride;
      Stored* weights = weights_ + index * weight_stride;
      const Floats largest = splat(latest_.largest[index]);
      Floats total = {};
      prefetch_row(tile.first + index, last_block);
      for (int key = tile.keys.begin; key < tile.keys.end; key += 2 * lanes) {
        const Floats even = exp2<coarse>((load(scores + key) - largest) * factor);
        const Floats odd = exp2<coarse>((load(scores + key + lanes) - largest) * factor);
        total += even + odd;
        store_two(weights + key, even, odd);
      }
      store(latest_.weights(index), total);
    }
  }

  // Asked for a row at a time among the exponentials, what the later steps touch arrives at no cost.
  FASTLM_INLINE void prefetch_row(int64_t index, bool last_block) const {
    for (int64_t column = 0; column < running.stride; column += cache_line / sizeof(float)) {
      __builtin_prefetch(running.row(index) + column);
    }
    if (!last_block) return;
    const Row& row = rows_[index];
    const Tensor& out = call_.out;
    const int64_t offset = task_.batch * out.stride[0] + row.head * out.stride[1] + row.query * out.stride[2];
    prefetch_bytes(static_cast<char*>(out.data) + offset * size_of(out.dtype),
                   out.shape[3] * size_of(out.dtype));
  }

  void weigh_values(const Multiplier<Stored>& multiply, const Tile tile) {
    for (int64_t column = 0; column < panels_.value_width; column += panel_width) {
      multiply(Product<Stored, Stored>{.left = weights_ + tile.keys.begin,
                                       .left_stride = weight_stride,
                                       .panel = panels_.value_panel(column) + tile.keys.begin * panel_width,
                                       .result = latest_.sums + column,
                                       .result_stride = latest_.stride,
                                       .rows = tile.rows,
                                       .depth = tile.keys.size()});
    }
  }

  template <class T>
  void finish_row(int64_t index) const {
    const Row row = rows_[index];
    const float own_total = sum_across(load(running.weights(index)));
    const bool blind = own_total == 0;
    float scale = 1 / own_total;
    if (options_.sinks || call_.lse) {
      const double own_largest = blind ? -infinity : double(running.largest[index]) * unit_;
      const double sink = options_.sinks ? *options_.sinks.at<const float>(row.head) : -infinity;
      const double largest = max(own_largest, sink);
      const double share = __builtin_exp(own_largest - largest);
      const double total = own_total * share + __builtin_exp(sink - largest);
      if (options_.sinks) scale = share / total;
      if (call_.lse)
        *call_.lse.at<float>(task_.batch, row.head, row.query) =
            blind ? sink : largest + __builtin_log(total);
    }
    const float* sums = running.row(index);
    T* out = call_.out.at<T>(task_.batch, row.head, row.query);
    for_vectors(call_.v.shape[3], [=](int64_t start, auto extent) FASTLM_LAMBDA {
      store(out + start, blind ? Floats{} : load(sums + start) * scale, extent);
    });
  }

  const AttentionCall& call_;
  const AttentionOptions& options_;
  BlockPanels<Stored> panels_;
  Visibility visibility_;
  const Partials latest_;  // of one tile over one block
  const int64_t query_stride_;
  Stored* const queries_;
  Row* const rows_;
  Stored* const weights_;
  float* const scores_;
  // Plain scores stay unscaled: their positive scale is folded into the exponential's factor.
  const bool plain_;
  const float unit_, factor_;
  Task task_;
};

template <class Stored>
void attend_by_task(const AttentionCall& call, const Schedule& schedule, const Worker& worker) {
  Arena arena(worker.own);
  Attention<Stored> attention(arena, call, schedule);
  const Multiplier<Stored> multiply(schedule.task_rows);
  const auto run_task = [&](const Task& task, auto take_block) {
    if (task.rows.empty()) return;
    attention.start(task);
    attention.running.clear(task.rows.size());
    const Range blocks = schedule.task_blocks(task);
    for (int64_t block = blocks.begin; block < blocks.end; ++block) take_block(block);
    attention.finish();
  };
  if (!schedule.splits_keys) {
    for_tasks(worker, schedule.tasks, [&](int64_t index) {
      run_task(schedule.task(index),
               [&](int64_t block) { attention.attend(multiply, block, attention.running); });
    });
    return;
  }

  const int64_t partials_bytes = scratch_bytes<Partials>(call, schedule.task_rows);
  const auto shared_partials = [&](int64_t task, int64_t block) {
    Arena place(static_cast<char*>(worker.shared) + (task * schedule.blocks + block) * partials_bytes);
    return Partials(place, call, schedule.task_rows);
  };
  int64_t pieces = 0;
  for (int64_t index = 0; index < schedule.tasks; ++index)
    pieces += schedule.task_blocks(schedule.task(index)).size();
  Range mine = share(worker, pieces);  // counted from the first block of the task at hand
  for (int64_t index = 0; index < schedule.tasks; ++index) {
    const Task task = schedule.task(index);
    const Range blocks = schedule.task_blocks(task);
    const Range taken = {blocks.begin + max<int64_t>(mine.begin, 0),
                         min(blocks.end, blocks.begin + mine.end)};
    if (!taken.empty()) attention.start(task);
    for (int64_t block = taken.begin; block < taken.end; ++block) {
      const Partials partials = shared_partials(index, block);
      partials.clear(task.rows.size());
      attention.attend(multiply, block, partials);
    }
    mine = {mine.begin - blocks.size(), mine.end - blocks.size()};
  }
  barrier(worker);
  const Range tasks = share(worker, schedule.tasks);
  for (int64_t index = tasks.begin; index < tasks.end; ++index) {
    run_task(schedule.task(index), [&](int64_t block) { attention.absorb(shared_partials(index, block)); });
  }
}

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

Plan plan(const AttentionCall& call, int threads) {
  const AttentionOptions& options = call.options;
  const Schedule schedule(call, threads);
  const double keys = min<int64_t>(options.max_keys, int64_t{options.left} + options.right + 1);
  const double rows = double(call.q.shape[0]) * call.q.shape[1] * call.q.shape[2];
  const double sizes = call.q.shape[3] + call.v.shape[3];
  Plan result = {rows * (200 + keys * (0.5 + sizes / product_rate(call.q.dtype))) +
                 schedule.tasks * keys * sizes / 4};
  with_stored_type(call, [&]<class Stored>(Stored) {
    result.own_bytes = scratch_bytes<Attention<Stored>>(call, schedule);
  });
  if (schedule.splits_keys) {
    result.shared_bytes =
        schedule.tasks * schedule.blocks * scratch_bytes<Partials>(call, schedule.task_rows);
  }
  return result;
}

void run(const AttentionCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const Schedule schedule(call, worker.count);
  with_stored_type(call, [&]<class Stored>(Stored) { attend_by_task<Stored>(call, schedule, worker); });
}

}  // namespace

extern constinit const Kernel<AttentionCall> attention = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
