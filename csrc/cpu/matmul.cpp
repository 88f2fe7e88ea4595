// a @ b.T + bias, for operands that lie by rows or by columns, and are laid out as they are read.
//
// A thread owns a slab of a's rows and a run of b's panels. As much of the slab's depth as fits stays in the
// second-level cache, and each piece of a panel in the first while the slab passes over it. A few rows are
// bound by reading b, and many by arithmetic. A b of few rows would leave its one panel mostly empty, so it
// changes places with a, and the results are turned back as they are written.
#include "cpu/product_shallow.h"
#include "cpu/squares.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t most_rows = 512;
constexpr int64_t most_panels = 32;
// Where b lies by columns, a panel is a narrow strip of memory, so several are laid out together.
constexpr int64_t group_panels = 8;
constexpr int64_t widest_line = most_panels * panel_width;
static_assert(widest_line >= most_rows);
constexpr int64_t slab_bytes = 512 << 10;
constexpr int64_t few_columns = 20;
constexpr int64_t shallow_depth = 128;  // most_panels of it fit the second-level cache

struct Sides : MatmulCall {
  bool are_swapped;  // then `out` and `bias` are still the caller's

  explicit Sides(const MatmulCall& call) : MatmulCall(call) {
    const int64_t columns = b.shape[0];
    are_swapped = columns <= few_columns && columns < a.shape[0] && b.shape[1] > 4 * columns;
    if (are_swapped) a = call.b, b = call.a;
  }
};

bool lies_by_rows(const Tensor& matrix) {
  return matrix.shape[1] == 1 || matrix.stride[1] == 1;
}

// `count` in parts of at most `most`, as even as multiples of `step` can be: the length of one.
int64_t even_part(int64_t count, int64_t most, int64_t step) {
  return round_up(divide_up(count, divide_up(count, most)), step);
}

template <class T>
class Matmul {
  using Stored = Operand<T>;

 public:
  Matmul(Arena& arena, const Sides& call)
      : slab_rows(even_part(call.a.shape[0], most_rows, tile_rows)),
        call_(call),
        depth_(call.a.shape[1]),
        chunk_(min(round_up(depth_, depth_step),
                   slab_bytes / slab_rows / int64_t{sizeof(Stored)} / run_depth * run_depth)),
        stride_(spread_stride<Stored>(chunk_)),
        left_(arena.take<Stored>(round_up(slab_rows, patch_rows) * stride_)),  // see ShallowProduct
        is_shallow_(depth_ <= shallow_depth && !uses_amx<Stored> && !call.are_swapped &&
                    !multiplies_in_place(call.a.shape[0])),
        piece_size_((is_shallow_ ? chunk_ : run_depth) * panel_width),
        group_(is_shallow_                            ? most_panels
               : lies_by_rows(call.b)                 ? 1
               : multiplies_in_place(call.a.shape[0]) ? most_panels
                                                      : group_panels),
        pieces_(arena.take<Stored>(group_ * piece_size_)),
        sums_(arena.take<float>(
            is_shallow_ ? 0 : slab_rows * panel_width * (chunk_ < depth_ ? most_panels : group_))),
        zeros_(arena.take<float>(widest_line)) {
    if (zeros_) fill_zeros(zeros_, widest_line);
  }

  void multiply(Range rows, Range panels) {
    if (is_shallow_) return multiply_shallow(rows, {panels.begin * panel_width, panels.end * panel_width});
    const Multiplier<Stored> multiply(rows.size());
    for (int64_t start = 0; start < depth_; start += chunk_) {
      const Range depths = {start, min(start + chunk_, depth_)};
      if (chunk_ < depth_ || laid_row_ != rows.begin) lay_slab(rows, depths);
      laid_row_ = rows.begin;
      for (int64_t panel = panels.begin; panel < panels.end; panel += group_) {
        float* sums = sums_ + (chunk_ < depth_ ? panel - panels.begin : 0) * slab_rows * panel_width;
        const Range columns = {panel * panel_width, min(panel + group_, panels.end) * panel_width};
        multiply_group(multiply, rows, columns, depths, sums);
      }
    }
  }

  const int64_t slab_rows;

 private:
  // Past b's last row, that row stands in.
  const T* b_at(int64_t row, int64_t depth) const {
    return call_.b.template at<const T>(min(row, call_.b.shape[0] - 1), depth);
  }

  void lay_slab(Range rows, Range depths) {
    const Tensor& a = call_.a;
    if (lies_by_rows(a)) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (!is_shallow_ && row + 4 < rows.end)
          prefetch_bytes(a.at<const T>(row + 4, depths.begin), depths.size() * sizeof(T));
        lay_row<Stored>(left_ + (row - rows.begin) * stride_, a.at<const T>(row, depths.begin),
                        depths.size());
      }
      return;
    }
    for (int64_t depth = depths.begin; depth < depths.end; depth += square_side) {
      const void* columns[square_side];
      point_at_depths(columns, a, rows.begin, depth);
      for (int index = 0; index < min<int64_t>(square_side, depths.end - depth); ++index)
        prefetch_bytes(columns[index], rows.size() * sizeof(T));
      for (int64_t row = 0; row < rows.size(); row += square_side)
        lay_left_square<T>({columns, row, rows.size()}, left_ + row * stride_ + depth - depths.begin,
                           stride_);
    }
  }

  void point_at_depths(const void** columns, const Tensor& matrix, int64_t row, int64_t first) const {
    for (int index = 0; index < square_side; ++index) {
      columns[index] =
          first + index < depth_ ? matrix.at<const T>(row, first + index) : static_cast<const void*>(zeros_);
    }
  }

  void point_at_rows(const void** rows, int count, int64_t first, int64_t depth) const {
    for (int index = 0; index < count; ++index) rows[index] = b_at(first + index, depth);
  }

  void lay_pieces(Range columns, Range run) {
    const void* sources[square_side];
    if (lies_by_rows(call_.b)) {
      for (int64_t start = 0; start < columns.size(); start += panel_width) {
        Stored* piece = pieces_ + start / panel_width * piece_size_;
        point_at_rows(sources, square_side, columns.begin + start, 0);
        for (int64_t depth = run.begin; depth < run.end; depth += square_side)
          lay_square<RowsAre::columns, T>({sources, depth, depth_},
                                          piece + (depth - run.begin) * panel_width);
      }
      return;
    }
    for (int64_t depth = run.begin; depth < run.end; depth += square_side) {
      Stored* step = pieces_ + (depth - run.begin) * panel_width;
      point_at_depths(sources, call_.b, columns.begin, depth);
      for (int64_t start = 0; start < columns.size(); start += panel_width, step += piece_size_)
        lay_square<RowsAre::depths, T>({sources, start, call_.b.shape[0] - columns.begin}, step);
    }
  }

  void multiply_shallow(Range rows, Range columns) {
    if (laid_row_ != rows.begin) lay_slab(rows, {0, depth_});
    if (laid_column_ != columns.begin) lay_pieces(columns, {0, depth_});
    laid_row_ = rows.begin;
    laid_column_ = columns.begin;
    with_output([&]<class Out>(Out) {
      const ShallowProduct<Stored, T, Out> product = {
          .left = left_,
          .left_stride = stride_,
          .panels = pieces_,
          .panel_size = piece_size_,
          .bias = call_.bias ? call_.bias.template at<const T>(columns.begin) : nullptr,
          .out = call_.out.template at<Out>(rows.begin, columns.begin),
          .out_stride = call_.out.stride[0],
          .rows = rows.size(),
          .columns = min(columns.end, call_.b.shape[0]) - columns.begin,
          .depth = depth_,
          .adds = call_.adds};
      product.run();
    });
  }

  // Calls body(Out()).
  template <class Body>
  FASTLM_INLINE void with_output(Body body) const {
    call_.out.dtype == DType::float32 ? body(float()) : body(T());
  }

  // One of `parts` equal parts of a group's pieces.
  FASTLM_INLINE void prefetch_pieces(int64_t column, Range run, int part, int parts) const {
    const bool by_rows = lies_by_rows(call_.b);
    const Range lines = share({part, parts}, by_rows ? panel_width : run.size());
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      const T* start = by_rows ? b_at(column + line, run.begin) : b_at(column, run.begin + line);
      prefetch_bytes(start,
                     (by_rows ? run.size() : group_ * panel_width) * sizeof(T) + cache_line - sizeof(T));
    }
  }

  // A few rows times a b that lies by columns, which is read where it lies.
  void multiply_columns(Range rows, Range columns, Range depths, float* sums) {
    constexpr int lead = 16;  // the lines of b that are prefetched
    float* run_sums = reinterpret_cast<float*>(pieces_);
    for (int64_t start = depths.begin; start < depths.end; start += run_depth) {
      const int64_t count = round_up(min(run_depth, depths.end - start), square_side);
      const void* sources[run_depth + square_side];
      for (int64_t line = 0; line <= count; line += square_side)
        point_at_depths(sources + line, call_.b, columns.begin, start + line);
      multiply_straight<T>(ProductInPlace<Stored>{
          left_ + start - depths.begin, stride_, sources, sources + lead, count,
          min(columns.end, call_.b.shape[0]) - columns.begin, run_sums, widest_line, int(rows.size())});
      for (int64_t row = 0; row < rows.size(); ++row) {
        for (int64_t column = 0; column < columns.size(); column += lanes) {
          float* to = sums + (column / panel_width * slab_rows + row) * panel_width + column % panel_width;
          const Floats sum = load(run_sums + row * widest_line + column);
          store(to, start ? load(to) + sum : sum);
        }
      }
    }
    if (depths.end < depth_) return;
    for (int64_t column = 0; column < columns.size(); column += panel_width)
      finish(rows, columns.begin + column, sums + column * slab_rows);
  }

  void multiply_group(const Multiplier<Stored>& multiply, Range rows, Range columns, Range depths,
                      float* sums) {
    if constexpr (!has_amx) {
      if (multiplies_in_place(rows.size()) && lies_by_rows(call_.b)) {
        const void* sources[panel_width + lanes];
        point_at_rows(sources, panel_width + lanes, columns.begin, depths.begin);
        multiply_transposed<T>(ProductInPlace<Stored>{left_, stride_, sources, sources + lanes, panel_width,
                                                      depths.size(), sums, panel_width, int(rows.size()),
                                                      depths.begin > 0});
        if (depths.end == depth_) finish(rows, columns.begin, sums);
        return;
      }
      if (multiplies_in_place(call_.a.shape[0])) return multiply_columns(rows, columns, depths, sums);
    }
    const auto run_from = [&](int64_t start) { return Range{start, min(start + run_depth, depths.end)}; };
    const int tiles = divide_up(rows.size(), tile_rows);
    const int products = tiles * columns.size() / panel_width;
    for (Range run = run_from(depths.begin); !run.empty(); run = run_from(run.end)) {
      lay_pieces(columns, run);
      const bool last_run = run.end == depths.end;
      const Range next_run = run_from(last_run ? depths.begin : run.end);
      for (int index = 0; index < products; ++index) {
        const int64_t panel = index / tiles, first = index % tiles * tile_rows;
        const int64_t column = columns.begin + panel * panel_width;
        const Range tile = {rows.begin + first, min(rows.begin + first + tile_rows, rows.end)};
        float* result = sums + (panel * slab_rows + first) * panel_width;
        prefetch_pieces(last_run ? columns.end : columns.begin, next_run, index, products);
        if (run.end == depth_) prefetch_results(tile, column);
        multiply(Product<Stored, Stored>{.left = left_ + first * stride_ + run.begin - depths.begin,
                                         .left_stride = stride_,
                                         .panel = pieces_ + panel * piece_size_,
                                         .result = result,
                                         .result_stride = panel_width,
                                         .rows = int(tile.size()),
                                         .depth = run.size(),
                                         .adds = run.begin > 0,
                                         .rereads_panel = true});
        if (run.end == depth_) finish(tile, column, result);
      }
    }
  }

  FASTLM_INLINE void prefetch_results(Range rows, int64_t column) const {
    if (call_.are_swapped) return;  // the results then lie in one run
    const int bytes = size_of(call_.out.dtype);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      prefetch_bytes(static_cast<char*>(call_.out.data) + (row * call_.out.stride[0] + column) * bytes,
                     panel_width * bytes + cache_line - bytes);
    }
  }

  void finish(Range rows, int64_t column, const float* sums) const {
    alignas(cache_line) float turned[square_size];
    if (call_.are_swapped) {
      const void* sources[square_side];
      for (int row = 0; row < square_side; ++row)
        sources[row] = sums + min<int64_t>(row, rows.size() - 1) * panel_width;
      lay_square<RowsAre::columns, float>({sources, 0, panel_width}, turned);
      rows = {column, min(column + panel_width, call_.b.shape[0])};
      column = 0;
      sums = turned;
    }
    with_output([&]<class Out>(Out) { finish_as<Out>(rows, column, sums); });
  }

  template <class Out>
  void finish_as(Range rows, int64_t column, const float* sums) const {
    const T* bias = call_.bias.template at<const T>();
    const bool adds = call_.adds;
    const int64_t stride = call_.out.stride[0];
    Out* out = call_.out.template at<Out>(rows.begin) + column;
    const int64_t width = min<int64_t>(panel_width, call_.out.shape[1] - column);
    for_vectors(width, [=](int64_t start, auto extent) FASTLM_LAMBDA {
      const Floats shift = bias ? load(bias + column + start, extent) : Floats{};
      for (int64_t row = 0; row < rows.size(); ++row) {
        Out* to = out + row * stride + start;
        const Floats y = load(sums + row * panel_width + start) + shift;
        store(to, adds ? y + load(to, extent) : y, extent);
      }
    });
  }

  const Sides& call_;
  const int64_t depth_;
  const int64_t chunk_;  // the depth of a slab
  const int64_t stride_;
  Stored* const left_;
  const bool is_shallow_;
  const int64_t piece_size_, group_;
  Stored* const pieces_;
  float *const sums_, *const zeros_;
  int64_t laid_row_ = -1, laid_column_ = -1;
};

Plan plan(const MatmulCall& given, int) {
  const Sides call(given);
  const double elements = double(call.b.shape[0]) * call.b.shape[1];
  Plan result = {elements * (size_of(call.b.dtype) / 8.0 + call.a.shape[0] / product_rate(call.a.dtype))};
  result.cycles += 2.0 * call.a.shape[0] * (5 + divide_up(call.b.shape[0], lanes));
  with_type(call.a.dtype, [&]<class T>(T) { result.own_bytes = scratch_bytes<Matmul<T>>(call); });
  return result;
}

void run(const MatmulCall& given, const Worker& worker) {
  const Sides call(given);
  with_type(call.a.dtype, [&]<class T>(T) {
    Arena arena(worker.own);
    Matmul<T> matmul(arena, call);
    const int64_t rows = call.a.shape[0];
    const int64_t slabs = divide_up(rows, matmul.slab_rows);
    const int64_t panels = divide_up(call.b.shape[0], panel_width);
    // Few tasks have to come in a multiple of the threads, or some of those would idle at the end.
    int64_t runs = divide_up(panels, most_panels);
    while (runs < panels && slabs * runs < 8 * worker.count && slabs * runs % worker.count) ++runs;
    for_tasks(worker, slabs * runs, [&](int64_t task) {
      const int64_t first = task / runs * matmul.slab_rows;
      matmul.multiply({first, min(first + matmul.slab_rows, rows)},
                      share({int(task % runs), int(runs)}, panels));
    });
  });
}

}  // namespace

extern constinit const Kernel<MatmulCall> matmul = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
