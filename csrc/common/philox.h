// Philox4x32-10 (Salmon et al., 2011), and the one random number that a sampled row draws from it.
#pragma once

#include "common/options.h"

namespace fastlm {

struct PhiloxWords {
  uint32_t word[4];
};

FASTLM_INLINE PhiloxWords philox(uint64_t seed, PhiloxWords counter) {
  uint32_t key_low = static_cast<uint32_t>(seed);
  uint32_t key_high = static_cast<uint32_t>(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * counter.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * counter.word[2];
    counter = {
        {static_cast<uint32_t>(second >> 32) ^ counter.word[1] ^ key_low, static_cast<uint32_t>(second),
         static_cast<uint32_t>(first >> 32) ^ counter.word[3] ^ key_high, static_cast<uint32_t>(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

// Uniform in [0, 1), as SamplingOptions in fastlm/options.py defines it.
FASTLM_INLINE double row_uniform(const SamplingOptions& options, int64_t row) {
  const uint64_t offset = options.offset[row];
  const uint32_t stream = options.seed.values ? 0 : static_cast<uint32_t>(row);
  const PhiloxWords counter = {
      {static_cast<uint32_t>(offset), static_cast<uint32_t>(offset >> 32), stream, 0}};
  const PhiloxWords random = philox(options.seed[row], counter);
  return static_cast<double>((uint64_t{random.word[0]} << 32 | random.word[1]) >> 11) * 0x1p-53;
}

}  // namespace fastlm
