"""Building a fresh Transformer, training it beside transformers, and saving it."""

import json
import math
import os
import shutil
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from fastlm import Generator, Transformer
from fastlm.models import Config, RotaryConfig, staged_checkpoint
from tests.support import watch_kernels
from tests.test_transformer import CLOSE
from tests.tiny_models import CONFIGS, VOCAB_SIZE, greedy, random_ids, roughen, save_checkpoint, tiny_model

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": VOCAB_SIZE, "width": 32, "layers": 2, "heads": 2, "context": 32}
FRESH = {
    "learned": {"positions": "learned", "tied": False},
    "sinusoidal": {"positions": "sinusoidal", "dropout": 0.1},
    "rotary": {"dropout": 0.1, "eos_token_ids": (1, 2), "pad_token_ids": (0,), "rotary": RotaryConfig(50, 2)},
    "narrow heads": {"model_type": "mistral", "heads": 3, "head_size": 8, "windows": (None, None)},
    "one window": {"model_type": "mistral", "windows": (5, None)},
    "no window": {"model_type": "qwen3", "qk_norm": True, "head_size": 8, "windows": (None, None)},
}


def fresh_model(**fields):
    torch.manual_seed(0)
    return Transformer(Config.create(**SIZES | fields))


def in_transformers(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values())
    return model


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"width": "32"}, "width is '32'"),
        ({"heads": 0}, "heads is 0"),
        ({"heads": 5}, r"heads is 5; expected a divisor of width \(32\)"),
        ({"heads": 32}, "head_size is 1; expected an even"),
        ({"layers": 10**12}, "layers is 1000000000000"),
        ({"context": 8.0}, "context is 8.0"),
        ({"kv_heads": 3}, "kv_heads is 3"),
        ({"positions": "alibi"}, "positions is 'alibi'"),
        ({"dropout": 1}, "dropout is 1"),
        ({"residual_dropout": -0.1}, "residual_dropout is -0.1"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
        ({"tied": "no"}, "tied is 'no'"),
        ({"norm_eps": math.nan}, "norm_eps is nan"),
        ({"rotary": True}, "rotary is True"),
        ({"windows": (4,)}, "each of the 2 layers"),
        ({"eos_token_ids": 1}, "eos_token_ids is 1; expected a tuple"),
        ({"layer_norm": True}, "layer_norm is True, .* could not be saved; no other"),
        ({"sinusoidal": True}, "sinusoidal is True, .* could not be saved"),
        ({"qk_norm": True}, "qk_norm is True, .* use model_type='qwen3'"),
        ({"windows": (4, 4)}, r"windows is \(4, 4\), .* use model_type='mistral'"),
        ({"model_type": "mistral", "windows": (4, 8)}, r"windows is \(4, 8\), .* no other"),
        ({"positions": "learned", "kv_heads": 1}, "kv_heads is 1, .* gpt2 needs 2"),
        ({"positions": "learned", "head_size": 8}, "head_size is 8, .* gpt2 needs 16"),
        ({"heads": 3, "head_size": 8}, "heads is 3, .* use model_type='mistral'"),
    ],
)
def test_a_bad_config_is_refused_before_a_model_is_built(fields, message):
    with pytest.raises(ValueError, match=message):
        Config.create(**SIZES | fields)


def test_sinusoidal_positions_are_the_formula_and_stay_fixed(tmp_path):
    model = fresh_model(positions="sinusoidal", width=15, heads=3)
    table = model.position_embedding.clone()
    for position, column in [(0, 0), (0, 1), (7, 4), (7, 5), (31, 14)]:
        wave = (math.cos if column % 2 else math.sin)(position / 10000 ** (column // 2 * 2 / 15))
        assert table[position, column].item() == pytest.approx(wave * 0.02 * math.sqrt(2), abs=1e-7)
    model.save_pretrained(tmp_path)
    for each in (model, Transformer.from_pretrained(tmp_path, device="cpu")):
        head = each.head.weight.clone()
        loss_curve(each, random_ids(2, 2, 8))
        assert torch.equal(each.position_embedding, table)
        assert not torch.equal(each.head.weight, head)
    assert Generator(model).generate([5, 6], max_new_tokens=8).token_ids == greedy(model.eval(), [5, 6], 8)


def loss_curve(model, batches, autocast=False):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=3e-3, fused=True)
    losses = []
    for ids in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_200_steps_follow_the_loss_curve_of_transformers(positions, tmp_path):
    # Each token is 1 to 4 above the one before it, so that the best loss is log(4).
    generator = torch.Generator().manual_seed(0)
    strides = torch.randint(1, 5, (200, 16, 12), generator=generator)
    batches = (torch.randint(64, (200, 16, 1), generator=generator) + strides.cumsum(2)) % 64
    fresh_model(positions=positions, vocab_size=64).save_pretrained(tmp_path)
    expected = loss_curve(in_transformers(tmp_path, attn_implementation="eager"), batches)
    excess = expected - math.log(4)
    assert excess[-20:].mean() < excess[0] / 10, "there is a curve to follow"

    def on_the_kernels(autocast):
        model = Transformer.from_pretrained(tmp_path, device="cpu")
        with watch_kernels(force=True) as kernels:
            losses = loss_curve(model, batches, autocast)
        assert {"attention", "attention_backward", "norm_backward", "cross_entropy"} <= kernels
        return losses

    exact, rounded = on_the_kernels(autocast=False), on_the_kernels(autocast=True)
    assert_close(exact, expected, rtol=0.01, atol=0)
    assert not torch.equal(rounded, exact)
    assert_close(rounded.view(10, 20).mean(1), expected.view(10, 20).mean(1), rtol=0.01, atol=0)


@pytest.mark.parametrize("kind", [*CONFIGS, *FRESH])
def test_a_saved_model_gives_the_same_logits_in_transformers_and_here(kind, tmp_path):
    model = tiny_model(kind) if kind in CONFIGS else roughen(fresh_model(init_std=0.15, **FRESH[kind]))
    model.save_pretrained(tmp_path / "new" / "model")
    ours = Transformer.from_pretrained(tmp_path / "new" / "model", device="cpu")
    theirs = in_transformers(tmp_path / "new" / "model")
    ids = random_ids(2, 30)
    assert ours.config == model.config
    assert torch.equal(ours(ids).logits, model(ids).logits)
    assert_close(theirs(ids).logits, model(ids).logits, **CLOSE)
    for settings in (theirs.config, theirs.generation_config):
        ids = [settings.eos_token_id] if type(settings.eos_token_id) is int else settings.eos_token_id or []
        assert tuple(ids) == model.config.eos_token_ids


def test_saving_keeps_the_dtype_and_the_generation_config(tmp_path):
    model = tiny_model(pad_token_id=7).bfloat16()
    model.generation_config = {"do_sample": True, "top_p": 0.5, "eos_token_id": [1, 9]}
    model.save_pretrained(tmp_path)
    ours, theirs = Transformer.from_pretrained(tmp_path), in_transformers(tmp_path)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert ours.generation_config == model.generation_config | {"bos_token_id": 0, "pad_token_id": 7}
    assert (theirs.generation_config.top_p, theirs.generation_config.eos_token_id) == (0.5, [1, 9])
    assert theirs.config.pad_token_id == 7
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1, "the weights are as readable"


OWN_FILES = {"notes.txt": "mine", "extra.safetensors": "mine too", "logs/run.txt": "and this"}
MODEL_FILES = {"config.json", "generation_config.json", "model.safetensors"}
TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture
def folder(tmp_path):
    """A sharded checkpoint among a user's own files."""
    folder = tmp_path / "model"
    save_checkpoint(folder, "gpt2", max_shard_size="300KB")
    assert (folder / "model.safetensors.index.json").exists()
    (folder / "logs").mkdir()
    for name, text in OWN_FILES.items():
        (folder / name).write_text(text)
    return folder


def contents(folder):
    """What a reader finds there."""
    paths = [*folder.iterdir(), *(folder / "logs").iterdir()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def is_tidy(folder):
    return not any(path.is_symlink() or path.name.startswith(".") for path in folder.iterdir())


def test_a_save_killed_at_any_point_leaves_one_checkpoint_whole(folder, tmp_path):
    # A kill leaves the disk as it is, so a copy made before each change stands for one.
    model, old, snapshots = fresh_model(), contents(folder), []
    copying = False

    def after_a_snapshot(change):
        def run(*arguments, **keywords):
            nonlocal copying
            if not copying:
                copying = True
                snapshots.append(shutil.copytree(folder, tmp_path / str(len(snapshots)), symlinks=True))
                copying = False
            return change(*arguments, **keywords)

        return run

    changes = ("mkdir", "link", "symlink", "replace", "rename", "unlink", "rmdir")
    with mock.patch.multiple(os, **{name: after_a_snapshot(getattr(os, name)) for name in changes}):
        model.save_pretrained(folder)
    new = contents(folder)
    assert set(new) == MODEL_FILES | TOKENIZER_FILES | set(OWN_FILES)
    assert all(new[name] == old[name] for name in (*TOKENIZER_FILES, *OWN_FILES))
    assert is_tidy(folder)

    is_new = [contents(snapshot) == new for snapshot in snapshots]
    switch = is_new.index(True)
    assert switch > 5 and all(is_new[switch:])
    assert all(contents(snapshot) == old for snapshot in snapshots[:switch])
    for snapshot, model_type in [(snapshots[switch - 1], "gpt2"), (snapshots[switch], "llama")]:
        assert in_transformers(snapshot).config.model_type == model_type
        assert Transformer.from_pretrained(snapshot).config.model_type == model_type
    with mock.patch("os.fsync"):
        for snapshot in snapshots:
            model.save_pretrained(snapshot)
            assert contents(snapshot) == new and is_tidy(snapshot)


def test_a_failed_save_changes_nothing(folder):
    old, model = contents(folder), fresh_model()
    with pytest.raises(KeyboardInterrupt), staged_checkpoint(folder) as stage:
        model.save_pretrained(stage)
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="packed for inference"):
        model.packed().save_pretrained(folder)
    with pytest.raises(NotADirectoryError, match=r"notes\.txt is a file"):
        model.save_pretrained(folder / "notes.txt")
    assert contents(folder) == old and is_tidy(folder)
    (folder / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(FileExistsError, match="not a model's config"):
        model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text()) == {"theme": "dark"}


def test_saving_to_the_folder_in_place_of_its_stage_is_refused(folder):
    old, model = contents(folder), fresh_model()
    # Without the lock, a missing refusal fails this test and does not hang it.
    with (
        mock.patch("fcntl.flock"),
        pytest.raises(ValueError, match="already being saved"),
        staged_checkpoint(folder),
    ):
        model.save_pretrained(folder / "logs" / "..")
    assert contents(folder) == old and is_tidy(folder)
    model.save_pretrained(folder)


def test_a_new_tokenizer_takes_the_old_ones_settings_away(folder):
    old = contents(folder)
    with staged_checkpoint(folder) as stage:
        (stage / "tokenizer.json").write_bytes(old["tokenizer.json"])
    assert set(old) - set(contents(folder)) == TOKENIZER_FILES - {"tokenizer.json"}


@pytest.mark.parametrize("missing", ["link", "symlink"])
def test_saving_where_there_are_no_links(folder, missing, recwarn):
    model = fresh_model()
    with mock.patch.object(os, missing, side_effect=PermissionError):
        model.save_pretrained(folder)
    assert any("one by one" in str(warning.message) for warning in recwarn) == (missing == "symlink")
    assert set(contents(folder)) == MODEL_FILES | TOKENIZER_FILES | set(OWN_FILES) and is_tidy(folder)
    assert Transformer.from_pretrained(folder).config == model.config
