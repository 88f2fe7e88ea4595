"""Real checkpoints against transformers, in float32."""

import pytest
import torch

from fastlm import Generator

pytestmark = pytest.mark.hub

PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Café 😀, naïve, and 日本語 are"]
TEXT = (
    "The lighthouse stood on a spit of shingle at the mouth of the river. Its keeper rowed across each "
    "morning, trimmed the lamp, wrote the weather in a ledger and rowed home again before the tide turned."
)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_matches_transformers(name):
    import transformers

    generator = Generator.from_pretrained(name, torch.float32, "cpu")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def check(completion, inputs):
        expected = theirs.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :]
        assert completion.token_ids == expected.tolist()
        assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)

    for prompt, completion in zip(PROMPTS, generator.generate(PROMPTS, max_new_tokens=24), strict=True):
        check(completion, tokenizer(prompt, return_tensors="pt"))
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": "What is the capital of Italy?"}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        check(generator.chat(messages, max_new_tokens=24), inputs)

    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = theirs(ids, labels=ids).loss.exp().item()
    assert generator.perplexity(TEXT) == pytest.approx(expected, rel=2e-4)
