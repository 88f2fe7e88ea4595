// This instruction set's table. It is plain data, so none of its code runs before the set is chosen.
#include "cpu/calls.h"

namespace fastlm::cpu::FASTLM_ISA {

extern const Kernel<AttentionCall> attention;
extern const Kernel<AttentionBackwardCall> attention_backward;
extern const Kernel<CacheAppendCall> cache_append;
extern const Kernel<NormCall> norm;
extern const Kernel<NormBackwardCall> norm_backward;
extern const Kernel<SoftmaxCall> softmax;
extern const Kernel<SoftmaxBackwardCall> softmax_backward;
extern const Kernel<SoftmaxColumnsCall> softmax_columns;
extern const Kernel<CrossEntropyCall> cross_entropy;
extern const Kernel<SamplingCall> sampling;
extern const Kernel<RotaryCall> rotary;
extern const Kernel<GatedActivationCall> gated_activation;
extern const Kernel<TransposeCall> transposed_copy;
extern const Kernel<MatmulCall> matmul;
extern const Kernel<PackCall> pack_weight;
extern const Kernel<CodeCall> code_weight;
extern const Kernel<PackedRowsCall> packed_rows;
extern const Kernel<LinearCall> packed_linear;

extern constinit const Kernels kernels = {
    attention,   attention_backward, cache_append,    norm,          norm_backward,
    softmax,     softmax_backward,   softmax_columns, cross_entropy, sampling,
    rotary,      gated_activation,   transposed_copy, matmul,        pack_weight,
    code_weight, packed_rows,        packed_linear};

}  // namespace fastlm::cpu::FASTLM_ISA
