// softmax(scores) @ v, in memory linear in the length.
//
// A thread owns a task (attention_tasks.h). For each block of keys it lays out the keys and values once, and
// then takes its rows a tile at a time through two products with the exponentials between. Many rows are
// bound by arithmetic, and a few by reading the keys.
//
// Each block's softmax is taken alone, and the blocks are merged in order. So a row's bits do not depend on
// the other rows, nor on whether one thread takes all its blocks or, in decoding, several share them.
#include "cpu/attention_scores.h"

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
        scorer_(arena, call, schedule.most_rows),
        latest_(arena, call, tile_rows) {}

  void start(const Task& task) { scorer_.start(task); }

  void attend(const Multiplier<Stored>& multiply, int64_t block, const Partials& into) {
    if (!scorer_.open(block)) return;
    scorer_.for_tiles([&](const Tile tile) {
      scorer_.score(multiply, tile);
      find_largest(tile);
      options_.dropout_p ? exponentiate<true>(tile) : exponentiate<false>(tile);
      weigh_values(multiply, tile);
      merge(into, tile.first, latest_, tile.rows, scorer_.factor);
    });
  }

  void absorb(const Partials& block) const {
    merge(running, 0, block, scorer_.task.rows.size(), scorer_.factor);
  }

  void finish() const {
    with_type(call_.q.dtype, [&]<class T>(T) {
      for (int64_t index = 0; index < scorer_.task.rows.size(); ++index) finish_row<T>(index);
    });
  }

  const Partials running;

 private:
  void find_largest(const Tile tile) const {
    for (int index = 0; index < tile.rows; ++index) {
      const float* scores = scorer_.row_scores(index);
      Floats even = splat(-largest_float);
      Floats odd = even;
      for (int key = tile.keys.begin; key < tile.keys.end; key += 2 * lanes) {
        even = max(load(scores + key), even);
        odd = max(load(scores + key + lanes), odd);
      }
      latest_.largest[index] = max_across(max(even, odd))[0];
    }
  }

  // Turns scores into weights, and fills in the summed weights of `latest_`.
  template <bool drops>
  void exponentiate(const Tile tile) const {
    constexpr bool coarse = Scorer<Stored>::coarse;
    const int64_t last_position = scorer_.rows[tile.first + tile.rows - 1].position;
    const bool last_block = window_keys(options_, scorer_.task.keys, 0, last_position).end <=
                            scorer_.block.first_key + block_keys;
    const float factor = scorer_.factor;
    for (int index = 0; index < tile.rows; ++index) {
      const float* scores = scorer_.row_scores(index);
      Stored* weights = scorer_.row_weights(index);
      const Floats largest = splat(latest_.largest[index]);
      Floats total = {};
      float keeps[block_keys];
      if (drops) scorer_.dropout_factors(tile, index, keeps);
      prefetch_row(tile.first + index, last_block);
      for (int key = tile.keys.begin; key < tile.keys.end; key += 2 * lanes) {
        Floats even = exp2<coarse>((load(scores + key) - largest) * factor);
        Floats odd = exp2<coarse>((load(scores + key + lanes) - largest) * factor);
        total += even + odd;
        if (drops) {
          even *= load(keeps + key);
          odd *= load(keeps + key + lanes);
        }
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
    const Row& row = scorer_.rows[index];
    const Tensor& out = call_.out;
    const int64_t offset =
        scorer_.task.batch * out.stride[0] + row.head * out.stride[1] + row.query * out.stride[2];
    prefetch_bytes(static_cast<char*>(out.data) + offset * size_of(out.dtype),
                   out.shape[3] * size_of(out.dtype));
  }

  void weigh_values(const Multiplier<Stored>& multiply, const Tile tile) {
    BlockPanels<Stored>& panels = scorer_.panels;
    const Stored* weights = scorer_.weights + tile.keys.begin;
    if constexpr (!has_amx) {
      if (multiplies_in_place(scorer_.task.rows.size())) {
        return panels.multiply_values({.left = weights,
                                       .left_stride = scorer_.weight_stride,
                                       .result = latest_.sums,
                                       .result_stride = latest_.stride,
                                       .rows = tile.rows});
      }
    }
    for (int64_t column = 0; column < panels.value_width; column += panel_width) {
      multiply(Product<Stored, Stored>{.left = weights,
                                       .left_stride = scorer_.weight_stride,
                                       .panel = panels.value_panel(column) + tile.keys.begin * panel_width,
                                       .result = latest_.sums + column,
                                       .result_stride = latest_.stride,
                                       .rows = tile.rows,
                                       .depth = scorer_.present_keys(tile)});
    }
  }

  template <class T>
  void finish_row(int64_t index) const {
    const float own_total = sum_across(load(running.weights(index)));
    const bool blind = own_total == 0;
    float scale = 1 / own_total;
    if (options_.sinks || call_.lse) {
      const double own_largest = blind ? -infinity : double(running.largest[index]) * scorer_.unit;
      const double sink =
          options_.sinks ? *options_.sinks.at<const float>(scorer_.rows[index].head) : -infinity;
      const double largest = max(own_largest, sink);
      const double share = __builtin_exp(own_largest - largest);
      const double total = own_total * share + __builtin_exp(sink - largest);
      if (options_.sinks) scale = share / total;
      if (call_.lse)
        *scorer_.template row_of<float>(call_.lse, index) = blind ? sink : largest + __builtin_log(total);
    }
    if (call_.stats) {
      float* stats = scorer_.template row_of<float>(call_.stats, index);
      stats[0] = running.largest[index];
      stats[1] = blind ? 0 : scale;
    }
    const float* sums = running.row(index);
    T* out = scorer_.template row_of<T>(call_.out, index);
    for_vectors(call_.v.shape[3], [=](int64_t start, auto extent) FASTLM_LAMBDA {
      store(out + start, blind ? Floats{} : load(sums + start) * scale, extent);
    });
  }

  const AttentionCall& call_;
  const AttentionOptions& options_;
  Scorer<Stored> scorer_;
  const Partials latest_;  // of one tile over one block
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

Plan plan(const AttentionCall& call, int threads) {
  const Schedule schedule(call, threads);
  Plan result = {attention_cycles(call, schedule)};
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
