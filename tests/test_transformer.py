"""The model against transformers, and its padding, packing, labels and cache."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import fastlm
from fastlm import Generator, KVCache, Transformer
from fastlm.models import Config
from tests.tiny_models import (
    CONFIGS,
    CONTEXT,
    VOCAB_SIZE,
    random_ids,
    save_checkpoint,
    tiny_model,
)

# float32 sums in another order, through two layers whose logits have a spread of about 2.
CLOSE = {"atol": 2e-4, "rtol": 1e-4}
LAYOUT_FAMILIES = ["gpt2", "mistral"]  # learned positions; rotary ones with a window


@pytest.mark.parametrize("family", CONFIGS)
def test_matches_transformers(family, tmp_path):
    theirs = save_checkpoint(tmp_path, family, max_shard_size="150KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    ours = Transformer.from_pretrained(tmp_path, device="cpu")
    assert ours.config == Config.from_dict(CONFIGS[family]), "transformers 4 and 5 describe one model"
    ids = random_ids(2, 70)
    expected = theirs(ids, labels=ids)
    with torch.no_grad():
        assert_close(ours(ids).logits, expected.logits, **CLOSE)

    output = ours(ids, labels=ids)
    assert output.logits is None
    assert_close(output.loss, expected.loss, **CLOSE)
    output.loss.backward()
    expected.loss.backward()
    embedding = ours.head.weight if ours.config.tied else ours.token_embedding
    assert_close(embedding.grad, theirs.get_input_embeddings().weight.grad, **CLOSE)

    prompt = ids[:1, :50]
    for options in ({}, {"repetition_penalty": 1.3}):
        tokens = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, **options)
        generator = Generator.from_pretrained(tmp_path, device="cpu")
        assert (
            generator.generate(prompt[0], max_new_tokens=24, **options).token_ids == tokens[0, 50:].tolist()
        )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_fresh_model_starts_near_the_uniform_distribution(family):
    model = Transformer(Config.from_dict(CONFIGS[family] | {"initializer_range": 0.02}))
    ids = random_ids(4, 64)
    loss = model(ids, labels=ids).loss
    assert loss.item() == pytest.approx(torch.tensor(VOCAB_SIZE).log().item(), abs=0.1)
    loss.backward()
    assert all(value.grad.isfinite().all() and value.grad.any() for value in model.parameters())


def test_dropout_acts_only_in_training():
    model = tiny_model("gpt2")
    ids = random_ids(1, 8)
    assert torch.equal(model(ids).logits, model(ids).logits)
    model.train()
    assert not torch.equal(model(ids).logits, model(ids).logits)


MASK = torch.tensor([[1] * 12, [0] * 5 + [1] * 7, [1] * 3 + [0] * 9, [0, 1, 1, 0] * 3, [0] * 12])


@pytest.mark.parametrize("family", LAYOUT_FAMILIES)
@pytest.mark.parametrize("with_positions", [False, True])
def test_padded_rows_are_as_if_alone(family, with_positions):
    model = tiny_model(family)
    ids = random_ids(*MASK.shape)
    inputs = {"attention_mask": MASK, "position_ids": MASK.cumsum(1) - 1 if with_positions else None}
    logits = model(ids, **inputs).logits
    assert logits.isfinite().all()
    losses = []
    for row, real in enumerate(MASK[:-1].bool()):
        alone = model(ids[row, real][None]).logits[0]
        assert_close(logits[row, real], alone, **CLOSE)
        losses.append(functional.cross_entropy(alone[:-1], ids[row, real][1:], reduction="none"))
    assert_close(model(ids, labels=ids, **inputs).loss, torch.cat(losses).mean(), **CLOSE)


@pytest.mark.parametrize("family", LAYOUT_FAMILIES)
def test_packed_documents_are_as_if_alone(family):
    model = tiny_model(family)
    ids = random_ids(2, 4)
    positions = torch.tensor([[0, 1, 0, 1]])
    alone = model(ids.view(4, 2)).logits
    assert_close(model(ids, position_ids=positions).logits.view_as(alone), alone, **CLOSE)
    labels = ids.clone()
    labels[0, 1] = -100
    expected = functional.cross_entropy(alone[1:, 0], ids.view(4, 2)[1:, 1])
    assert_close(model(ids, position_ids=positions, labels=labels).loss, expected, **CLOSE)


@pytest.mark.parametrize("family", LAYOUT_FAMILIES)
def test_a_cache_gives_the_logits_of_the_whole_sequence(family):
    model = tiny_model(family)
    mask = torch.cat([MASK, torch.ones_like(MASK)], 1)
    ids = random_ids(*mask.shape)
    expected = model(ids, attention_mask=mask).logits
    cache = KVCache(model, page_size=16)
    for _ in range(2):
        parts = [
            model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
            for start, end in [(0, 6), (6, 13), (13, 14), (14, 24)]
        ]
        assert_close(torch.cat(parts, 1)[mask.bool()], expected[mask.bool()], **CLOSE)
        assert cache.lengths == mask.sum(1).tolist()
        cache.clear()
        assert cache.pool.pages_in_use == 0


def test_a_cache_refuses_another_batch_and_an_overfull_context():
    model = tiny_model()
    cache = KVCache(model)
    model(random_ids(2, CONTEXT - 1), cache=cache)
    with pytest.raises(ValueError, match="3 sequences; expected the cache's 2"):
        model(random_ids(3, 1), cache=cache)
    with pytest.raises(ValueError, match=f"context is {CONTEXT}"):
        model(random_ids(2, 2), cache=cache)
    model(random_ids(2, 1), cache=cache)
    assert cache.lengths == [CONTEXT, CONTEXT]


IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    ("ids", "inputs", "error", "message"),
    [
        ([[5]], {}, TypeError, "input_ids is a list"),
        (IDS[0], {}, ValueError, r"input_ids has shape \[3\]"),
        (IDS[:, :0], {}, ValueError, r"input_ids has shape \[1, 0\]"),
        (IDS.float(), {}, TypeError, "input_ids has dtype torch.float32"),
        (IDS.to("meta"), {}, ValueError, "input_ids is on meta"),
        (-IDS, {}, ValueError, "input_ids holds -5"),
        (IDS + VOCAB_SIZE - 7, {}, ValueError, f"input_ids holds {VOCAB_SIZE}"),
        (random_ids(1, CONTEXT + 1), {}, ValueError, f"context is {CONTEXT}"),
        (IDS, {"attention_mask": torch.ones(1, 2)}, ValueError, r"attention_mask has shape \[1, 2\]"),
        (IDS, {"attention_mask": torch.tensor([[0, -1e9, 0]])}, ValueError, "attention_mask holds -1"),
        (IDS, {"attention_mask": torch.zeros(1, 3)}, ValueError, "attention_mask is all 0"),
        (IDS, {"position_ids": IDS + CONTEXT}, ValueError, "position_ids holds"),
        (IDS, {"labels": IDS - 6}, ValueError, "labels holds -1"),
        (IDS, {"labels": IDS, "cache": object()}, ValueError, "neither with a cache"),
    ],
)
def test_bad_input(ids, inputs, error, message):
    with pytest.raises(error, match=message):
        tiny_model("gpt2")(ids, **inputs)


@pytest.mark.parametrize("other", [lambda: tiny_model("llama3"), lambda: tiny_model().bfloat16()])
def test_another_models_cache_is_refused(other):
    ids = torch.tensor([[3, 4]])
    with pytest.raises(ValueError, match="made for another model"):
        tiny_model()(ids, cache=fastlm.KVCache(other()))
    with pytest.raises(TypeError, match="cache is a list"):
        tiny_model()(ids, cache=[])
