"""Small random models of every family, and what tests run them with. Nothing here needs the network."""

import copy
import functools

import tokenizers
import torch

import fastlm
from fastlm.generation import queues
from fastlm.models import Config, Transformer

VOCAB_SIZE = 320
CONTEXT = 256
START, END, TURN = 0, 1, 2
SPECIAL_TOKENS = ["<|start|>", "<|end|>", "<|turn|>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

SHARED = {"vocab_size": VOCAB_SIZE, "bos_token_id": START, "eos_token_id": END, "initializer_range": 0.15}
LLAMA = SHARED | {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# As transformers 4 writes them.
CONFIGS = {
    "gpt2": SHARED | {"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 2, "n_positions": CONTEXT},
    "llama": LLAMA,
    "llama3": LLAMA | {"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "biased": LLAMA
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 7},
    "qwen2": LLAMA
    | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": LLAMA
    | {"model_type": "qwen3", "head_dim": 64, "sliding_window": 5, "tie_word_embeddings": True},
}


class RunAheadQueue(queues.Queue):
    """A GPU's habits on the CPU: steps ahead of the host, idle rows, a warm-up, and one reused output."""

    run_ahead = queues.CudaQueue.run_ahead
    batch_size = queues.CudaQueue.batch_size
    prefill_tokens = 48

    def capture(self, step, back_ends):
        result = step()
        return lambda: result.copy_(step())


def roughen(model):
    """Norms start at 1 and biases at 0, where using the wrong one would not show."""
    with torch.no_grad():
        for value in model.parameters():
            if value.dim() == 1:
                value += 0.2 * torch.randn_like(value)
    return model.eval()


def tiny_model(family="llama", **changes):
    torch.manual_seed(0)
    return roughen(Transformer(Config.from_dict(CONFIGS[family] | changes)))


def transformers_model(family, **changes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[family] | changes))
    return roughen(transformers.AutoModelForCausalLM.from_config(config))


@functools.cache
def tiny_tokenizer():
    """Byte-level, so that most characters outside ASCII take several tokens."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "the quick brown fox jumps over the lazy dog while seven wizards quietly hum about their garden"
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def transformers_tokenizer(template=CHAT_TEMPLATE):
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer(), bos_token="<|start|>", eos_token="<|end|>", chat_template=template
    )


def save_checkpoint(folder, family="llama", **options):
    """Writes a whole checkpoint with transformers, and returns its model."""
    model = transformers_model(family)
    model.save_pretrained(folder, **options)
    transformers_tokenizer().save_pretrained(folder)
    return model


def random_ids(*shape, seed=0):
    return torch.randint(3, VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(seed))


def prompts_of(*lengths):
    return [random_ids(length, seed=seed).tolist() for seed, length in enumerate(lengths)]


def greedy(model, prompt, count, penalty=1.0):
    """The definition of greedy decoding: no cache and no batch."""
    tokens = list(prompt)
    with torch.no_grad(), fastlm.backend("reference"):
        for _ in range(count):
            logits = model(torch.tensor([tokens], device=model.device)).logits[0, -1].float()
            seen = logits[tokens]
            logits[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]
