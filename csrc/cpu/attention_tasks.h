// How an attention call is cut into tasks, in all three layouts. A task is a run of rows that read the same
// keys. A row is one query of one head; heads that share their keys lie side by side, so that a key is read
// once for all of them.
#pragma once

#include "cpu/product.h"

namespace fastlm::cpu::FASTLM_ISA {

// Keys are taken in blocks that start at multiples of this, whatever the window, the chunking or the paging.
inline constexpr int block_keys = 256;

struct Row {
  int head;
  int query;     // its index in q
  int position;  // among its sequence's keys
};

struct Task {
  int64_t sequence;
  int64_t batch;  // its index in the first dimension of q
  int kv_head, first_head, heads;
  int first_query, queries;  // of the whole sequence
  int first_key, keys;
  Range rows;  // among the sequence's queries * heads

  Row row(int64_t index) const {
    const int query = index / heads;
    return {first_head + int(index % heads), first_query + query, query + keys - queries};
  }

  Row after(const Row& row) const {
    if (row.head + 1 < first_head + heads) return {row.head + 1, row.query, row.position};
    return {first_head, row.query + 1, row.position + 1};
  }
};

// The keys that the window shows to any position from `first` to `last`.
FASTLM_INLINE Range window_keys(const AttentionOptions& options, int64_t keys, int64_t first, int64_t last) {
  return {max<int64_t>(0, first - options.left), min(keys, last + options.right + 1)};
}

class Schedule {
 public:
  struct Cut {
    int64_t height;   // the most rows in a task
    bool lone_heads;  // whether a task has one head even where heads could share it
  };

  Schedule(const AttentionCall& call, Cut cut) : call_(call) {
    const AttentionOptions& options = call.options;
    const bool heads_differ = options.mask.stride[1] || options.bias.stride[1];
    heads_ = heads_differ || cut.lone_heads ? 1 : call.q.shape[1] / call.k.shape[1];
    head_runs = call.q.shape[1] / heads_;
    sequences = options.query_starts ? options.query_starts.shape[0] - 1 : call.q.shape[0];
    blocks = divide_up(options.max_keys, block_keys);
    cut_rows(cut.height);
    most_rows = round_up(task_rows, tile_rows);
  }

  Schedule(const AttentionCall& call, int threads) : Schedule(call, Cut{tile_rows, false}) {
    // Tall tasks lay out each key fewer times, and short ones keep more threads busy. The tallest still fit
    // the second-level cache.
    const int64_t rows = int64_t{call.options.max_queries} * heads_;
    const int64_t wanted_tasks = threads == 1 ? 1 : 4 * threads;
    const int64_t tallest = call.q.shape[3] + call.v.shape[3] <= 256 ? 1024 : 256;
    const int64_t all_rows = call.q.shape[0] * call.q.shape[1] * call.q.shape[2];
    const int64_t height = min(tallest, max<int64_t>(2 * tile_rows, all_rows / wanted_tasks));
    cut_rows(height);
    most_rows = round_up(min(rows, tallest), tile_rows);
    splits_keys = rows <= tile_rows && tasks < wanted_tasks && blocks > 1;
  }

  Task task(int64_t index) const {
    int64_t sequence = is_ragged() ? 0 : index / row_runs / head_runs;
    for (int64_t end = is_ragged() ? sequences : 0; sequence + 1 < end;) {
      const int64_t middle = (sequence + end) / 2;
      (first_run(middle) * head_runs <= index ? sequence : end) = middle;
    }
    const int64_t place = index - first_run(sequence) * head_runs;
    const int64_t runs = first_run(sequence + 1) - first_run(sequence);
    return task(sequence, place / runs, place % runs);
  }

  // The runs of rows that a sequence has for each run of heads. Later ones are empty.
  int64_t runs_of(int64_t sequence) const {
    return is_ragged() ? divide_up(rows_before(sequence + 1) - rows_before(sequence), task_rows) : row_runs;
  }

  // A sequence's last rows come first: under a causal mask they take longest.
  Task task(int64_t sequence, int64_t head_run, int64_t row_run) const {
    const AttentionOptions& options = call_.options;
    Task task;
    task.sequence = sequence;
    task.heads = heads_;
    task.first_head = head_run * heads_;
    task.kv_head = task.first_head / (call_.q.shape[1] / call_.k.shape[1]);
    if (options.query_starts) {
      const int32_t* query_start = options.query_starts.at<const int32_t>(task.sequence);
      const int32_t* key_start = options.key_starts.at<const int32_t>(task.sequence);
      task.batch = 0;
      task.first_query = query_start[0];
      task.queries = query_start[1] - query_start[0];
      task.first_key = key_start[0];
      task.keys = key_start[1] - key_start[0];
    } else {
      task.batch = task.sequence;
      task.first_query = 0;
      task.queries = call_.q.shape[2];
      task.first_key = 0;
      task.keys =
          options.key_lengths ? *options.key_lengths.at<const int32_t>(task.sequence) : call_.k.shape[2];
    }
    const int64_t first_row = (runs_of(sequence) - 1 - row_run) * task_rows;
    task.rows = {max<int64_t>(0, first_row), min(first_row + task_rows, int64_t{task.queries} * heads_)};
    return task;
  }

  // The blocks that hold a key within the window of any of a task's rows.
  Range task_blocks(const Task& task) const {
    if (task.rows.empty()) return {0, 0};
    const Range keys = window_keys(call_.options, task.keys, task.row(task.rows.begin).position,
                                   task.row(task.rows.end - 1).position);
    return keys.empty() ? Range{0, 0} : Range{keys.begin / block_keys, divide_up(keys.end, block_keys)};
  }

  int64_t sequences, head_runs, row_runs;
  int64_t tasks, blocks;
  int64_t task_rows;
  int64_t most_rows;         // in a task, for any number of threads
  bool splits_keys = false;  // whether tasks are so few and short that threads share each one's blocks

 private:
  void cut_rows(int64_t height) {
    const int64_t rows = int64_t{call_.options.max_queries} * heads_;
    row_runs = divide_up(rows, height);
    task_rows = min(rows, round_up(divide_up(rows, row_runs), tile_rows));
    tasks = first_run(sequences) * head_runs;
  }

  // Then a short sequence must not get as many tasks as the longest: the empty ones could outnumber the
  // tokens.
  bool is_ragged() const { return call_.options.query_starts && row_runs > 1; }

  int64_t rows_before(int64_t sequence) const {
    return *call_.options.query_starts.at<const int32_t>(sequence) * heads_;
  }

  // Of all the sequences' runs. It leaves each at least its runs_of, and at most one more.
  int64_t first_run(int64_t sequence) const {
    return is_ragged() ? rows_before(sequence) / task_rows + sequence : sequence * row_runs;
  }

  const AttentionCall& call_;
  int64_t heads_;
};

}  // namespace fastlm::cpu::FASTLM_ISA
