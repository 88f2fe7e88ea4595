// Lossless 12-bit panels (see Coding in calls.h), turned back into bfloat16 a depth_step at a time.
#pragma once

#include "cpu/elements.h"

namespace fastlm::cpu::FASTLM_ISA {

using Bytes = uint8_t __attribute__((vector_size(4 * lanes)));

// A group of 128 weights is three cache lines: a line of codes, two to a byte, and two lines of low bytes.
// Within a line they are ordered so that interleaving, which works on 16 bytes at a time, puts them right.
struct CodedPlace {
  int64_t code, low;  // in bytes, from the panel's start
  int shift;          // of the code, in its byte

  static constexpr int run = 8;  // weights that stay side by side
  static constexpr int group = 128;
  static constexpr int group_bytes = 3 * cache_line;

  FASTLM_INLINE explicit CodedPlace(uint64_t index)
      : code(index / group * group_bytes + index % 32 / 8 * 16 + index / 32 % 2 * 8 + index % 8),
        low(code + (1 + index / 64 % 2) * cache_line),
        shift(index / 64 % 2 * 4) {}
};

// Reads one panel from its start.
class Decoder {
 public:
  static constexpr int step_size = depth_step * panel_width;

  Decoder(const PackedWeight& weight, int64_t panel)
      : from_(static_cast<const uint8_t*>(weight.panels) + panel * weight.panel_bytes()),
        outlier_(weight.coding.outliers + weight.coding.first_outliers[panel]) {
    for (int lane = 0; lane < 4 * lanes; lane += 16)
      __builtin_memcpy(reinterpret_cast<char*>(&table_) + lane, weight.coding.table, 16);
  }

  FASTLM_INLINE void step(BFloat16* to) {
    const Bytes table = table_;
    const uint8_t* from = from_;
#pragma GCC unroll 8
    for (int group = 0; group < step_size / CodedPlace::group; ++group) {
      for (int offset = 0; offset < cache_line; offset += sizeof(Bytes)) {
        const uint8_t* line = from + group * CodedPlace::group_bytes + offset;
        char* out = reinterpret_cast<char*>(to + group * CodedPlace::group) + offset;
        const Words codes = load_bytes<Words>(line);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const Bytes high = look_up(table, Bytes(codes >> 4 * half & 0x0F0F0F0F));
          const Bytes low = load_bytes<Bytes>(line + (1 + half) * cache_line);
          store_bytes(out + 2 * half * cache_line, interleave<0>(low, high));
          store_bytes(out + (2 * half + 1) * cache_line, interleave<1>(low, high));
        }
      }
    }
    from_ = from + step_size * 3 / 2;
    done_ += step_size;
    for (; *outlier_ >> 8 < done_; ++outlier_)
      reinterpret_cast<uint8_t*>(to + (*outlier_ >> 8) % step_size)[1] = *outlier_;
  }

  void all(BFloat16* to, int64_t depth) {
    for (int64_t start = 0; start < depth; start += depth_step) step(to + start * panel_width);
  }

 private:
  static FASTLM_INLINE Bytes look_up(Bytes table, Bytes codes) {
#if defined(__AVX512BW__)
    return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
#elif defined(__AVX2__)
    return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
#else
    Bytes found;
    for (int lane = 0; lane < 16; ++lane) found[lane] = table[codes[lane]];
    return found;
#endif
  }

  template <int half>
  static FASTLM_INLINE Bytes interleave(Bytes a, Bytes b) {
    return shuffle<[](int lane) { return lane / 16 * 16 + half * 8 + lane % 16 / 2 + lane % 2 * 4 * lanes; }>(
        a, b);
  }

  Bytes table_;
  const uint8_t* from_;
  const uint32_t* outlier_;
  uint32_t done_ = 0;
};

}  // namespace fastlm::cpu::FASTLM_ISA
