// Softmax, its logarithm and their gradients along the middle dimension of [blocks, length, columns]. A
// thread owns strips of columns, with a column in each lane, and walks down a strip once for each sum or
// maximum and once for the result. Bound by the exponentials until a strip outgrows the cache.
#include "cpu/elements.h"
#include "cpu/functions.h"

namespace fastlm::cpu::FASTLM_ISA {
namespace {

constexpr int64_t widest_strip = 512;
// One running sum down a long column would lose digits, so each run of this length is summed from zero.
constexpr int64_t run_length = 64;
// The hardware does not prefetch from one row of a strip to the next.
constexpr int64_t rows_ahead = 6;

template <class T>
class Strip {
 public:
  Strip(const SoftmaxColumnsCall& call, int64_t block, Range columns)
      : call_(call),
        length_(call.x.shape[1]),
        stride_(call.x.shape[2]),
        width_(columns.size()),
        origin_(block * length_ * stride_ + columns.begin),
        x_(call.x.at<const T>()),
        out_(call.out.at<T>()) {}

  void forward() const {
    Floats largest[widest_strip / lanes], totals[widest_strip / lanes];
    for (int vector = 0; vector * lanes < width_; ++vector) largest[vector] = splat(-__builtin_inff());
    walk({0, length_}, nullptr, [&](int vector, int64_t place, auto extent) FASTLM_LAMBDA {
      largest[vector] = max(largest[vector], load(x_ + place, extent));
    });
    const float factor = exp2_factor(call_.temperature);
    const auto gap = [&](int vector, int64_t place, auto extent)
                         FASTLM_LAMBDA { return load(x_ + place, extent) - largest[vector]; };
    sum(totals, [&](int vector, int64_t place, auto extent)
                    FASTLM_LAMBDA { return exp2(gap(vector, place, extent) * factor); });
    if (!call_.log) {
      for (int vector = 0; vector * lanes < width_; ++vector) totals[vector] = 1.0f / totals[vector];
      return walk({0, length_}, out_, [&](int vector, int64_t place, auto extent) FASTLM_LAMBDA {
        store(out_ + place, exp2<is_coarse<T>>(gap(vector, place, extent) * factor) * totals[vector], extent);
      });
    }
    for (int vector = 0; vector * lanes < width_; ++vector) totals[vector] = -logarithm(totals[vector]);
    const Reciprocal cooling(call_.temperature);
    walk({0, length_}, out_, [&](int vector, int64_t place, auto extent) FASTLM_LAMBDA {
      store(out_ + place,
            fma(gap(vector, place, extent) * cooling.first, splat(cooling.second), totals[vector]), extent);
    });
  }

  template <bool log>
  void backward() const {
    const T* grad_out = call_.grad_out.at<const T>();
    Floats totals[widest_strip / lanes];
    sum(totals, [&](int, int64_t place, auto extent) FASTLM_LAMBDA {
      const Floats grad = load(grad_out + place, extent);
      return log ? grad : grad * load(x_ + place, extent);
    });
    const Reciprocal cooling(call_.temperature);
    walk({0, length_}, out_, [&](int vector, int64_t place, auto extent) FASTLM_LAMBDA {
      const Floats slope =
          softmax_gradient<log>(load(x_ + place, extent), load(grad_out + place, extent), totals[vector]);
      store(out_ + place, slope * cooling.first * cooling.second, extent);
    });
  }

 private:
  // Prefetches x, and `other` if it is not null.
  template <class Visit>
  FASTLM_INLINE void walk(Range rows, const T* other, Visit visit) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = origin_ + row * stride_;
      for_vectors(width_, [&](int64_t start, auto extent) FASTLM_LAMBDA {
        prefetch(x_ + first + rows_ahead * stride_ + start);
        if (other) prefetch(other + first + rows_ahead * stride_ + start);
        visit(start / lanes, first + start, extent);
      });
    }
  }

  template <class Term>
  FASTLM_INLINE void sum(Floats* totals, Term term) const {
    Floats parts[widest_strip / lanes];
    for (int64_t start = 0; start < length_; start += run_length) {
      for (int vector = 0; vector * lanes < width_; ++vector) parts[vector] = Floats{};
      walk({start, min(start + run_length, length_)}, call_.grad_out.at<const T>(),
           [&](int vector, int64_t place, auto extent)
               FASTLM_LAMBDA { parts[vector] += term(vector, place, extent); });
      for (int vector = 0; vector * lanes < width_; ++vector)
        totals[vector] = start ? totals[vector] + parts[vector] : parts[vector];
    }
  }

  const SoftmaxColumnsCall& call_;
  const int64_t length_, stride_, width_, origin_;
  const T* const x_;
  T* const out_;
};

Plan plan(const SoftmaxColumnsCall& call, int) {
  return {16.0 * call.x.shape[0] * call.x.shape[1] * divide_up(call.x.shape[2], lanes)};
}

void run(const SoftmaxColumnsCall& call, const Worker& worker) {
  const FlushSubnormals flush;
  const int64_t blocks = call.x.shape[0], columns = call.x.shape[2];
  const int64_t width =
      min(widest_strip, round_up(divide_up(columns, divide_up(worker.count, blocks)), lanes));
  const int64_t strips = divide_up(columns, width);
  const Range own = share(worker, blocks * strips);
  with_type(call.x.dtype, [&]<class T>(T) {
    for (int64_t index = own.begin; index < own.end; ++index) {
      const int64_t first = index % strips * width;
      const Strip<T> strip(call, index / strips, {first, min(first + width, columns)});
      if (!call.grad_out) {
        strip.forward();
      } else {
        call.log ? strip.template backward<true>() : strip.template backward<false>();
      }
    }
  });
}

}  // namespace

extern constinit const Kernel<SoftmaxColumnsCall> softmax_columns = {plan, run};

}  // namespace fastlm::cpu::FASTLM_ISA
