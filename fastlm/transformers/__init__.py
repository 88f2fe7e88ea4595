"""fastlm inside Hugging Face transformers. Importing this registers `attn_implementation="fastlm"`.

Example:
    import fastlm.transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="fastlm")
    sampler = fastlm.transformers.Sampler(temperature=0.8, top_p=0.9)
    model.generate(input_ids, logits_processor=[sampler], do_sample=False)
"""

from fastlm.transformers.attention import IMPLEMENTATION
from fastlm.transformers.sampling import Sampler

__all__ = ["IMPLEMENTATION", "Sampler"]
