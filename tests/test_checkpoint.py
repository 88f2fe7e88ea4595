"""Reading checkpoints: what is accepted, and the error for what is not."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from fastlm import Generator, Transformer
from fastlm.models import Config
from fastlm.models.checkpoint import Checkpoint
from tests.tiny_models import CONFIGS, LLAMA3_ROPE, random_ids, save_checkpoint, tiny_model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_checkpoint(folder, "llama3")
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({name: value.clone() for name, value in load_file(path).items()}), path)


def logits(folder, **options):
    return Transformer.from_pretrained(folder, device="cpu", **options)(random_ids(1, 5)).logits


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "LlamaForToken"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "auto_map"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act is 'xielu'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type is 'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_parameters": {"mrope_section": [2, 3]}}, "mrope_section"),
        ("llama", {"rope_scaling": LLAMA3_ROPE | {"high_freq_factor": 1}}, "high_freq_factor is 1"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"sliding_window": 8}, "sliding_window is 8"),
        ("llama", {"hidden_size": "128"}, "hidden_size is '128'"),
        ("llama", {"num_hidden_layers": None}, "num_hidden_layers is missing"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ("llama", {"rms_norm_eps": 10**400}, "rms_norm_eps is 1000"),
        ("llama", {"tie_word_embeddings": "false"}, "tie_word_embeddings is 'false'"),
        ("qwen2", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_an_unsupported_config_is_refused_by_name(family, changes, message):
    with pytest.raises(ValueError, match=message):
        Config.from_dict(CONFIGS[family] | changes)


def test_a_null_window_is_none_and_a_missing_one_is_mistrals_default():
    mistral = CONFIGS["llama"] | {"model_type": "mistral"}
    assert Config.from_dict(mistral).windows == (4096, 4096)
    assert Config.from_dict(mistral | {"sliding_window": None}).windows == (None, None)


def test_the_dtype_is_the_checkpoints_unless_given(folder):
    edit_weights(folder, lambda weights: {name: value.bfloat16() for name, value in weights.items()})
    assert logits(folder).dtype == torch.bfloat16
    assert logits(folder, dtype="float32").dtype == torch.float32
    assert Generator.from_pretrained(folder, torch.float16, "cpu").dtype == torch.float16
    with pytest.raises(ValueError, match=r"dtype is torch\.int8"):
        logits(folder, dtype=torch.int8)
    with pytest.raises(ValueError, match="device is 'cuda:99'"):
        Transformer.from_pretrained(folder, device="cuda:99")


def test_tied_weights_under_either_name_or_both(folder):
    expected = logits(folder)
    embedding = "model.embed_tokens.weight"
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": weights[embedding].clone()})
    assert Transformer.from_pretrained(folder).config.tied
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": -weights[embedding]})
    torch.testing.assert_close(logits(folder), -expected)
    edit_weights(folder, lambda weights: {**weights, "lm_head.weight": weights[embedding].clone()})
    edit_weights(
        folder, lambda weights: {name: value for name, value in weights.items() if name != embedding}
    )
    assert torch.equal(logits(folder), expected)


def test_the_model_does_not_depend_on_its_file(folder):
    model = Transformer.from_pretrained(folder, device="cpu")
    expected = logits(folder)
    path = folder / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(model(random_ids(1, 5)).logits, expected)


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda weights: {name: value for name, value in weights.items() if name != NORM},
            "no tensor norm.weight",
        ),
        (lambda weights: weights | {NORM: torch.ones(1)}, r"norm.weight has shape \[1\]; .* \[128\]"),
        (lambda weights: weights | {NORM: weights[NORM].to(torch.int8)}, "quantised"),
        (lambda weights: weights | {"model.norm.bias": torch.ones(128)}, "no place for, such as norm.bias"),
    ],
)
def test_weights_that_do_not_fit_the_config(folder, edit, message):
    edit_weights(folder, edit)
    with pytest.raises(ValueError, match=message):
        logits(folder)


@pytest.mark.parametrize(
    "file",
    ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"],
)
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_cut_off_file_is_named(folder, file, share):
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: int(len(data) * share)])
    with pytest.raises(ValueError, match=file):
        Generator.from_pretrained(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=file):
        Generator.from_pretrained(folder)


def test_a_missing_folder_and_a_file_in_its_place(folder):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Transformer.from_pretrained(str(folder / "absent"))
    with pytest.raises(NotADirectoryError, match="expected the folder"):
        Transformer.from_pretrained(folder / "model.safetensors")


def test_pickled_weights_are_not_loaded(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="never loaded"):
        logits(folder)


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{outside}", "weights.bin", 3])
def test_a_shard_index_stays_in_its_folder(folder, shard):
    outside = (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    shard = shard.format(outside=outside) if isinstance(shard, str) else shard
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {NORM: shard}}))
    with pytest.raises(ValueError, match="in the checkpoint's own folder"):
        logits(folder)


def test_files_saved_on_windows(folder):
    messages = [{"role": "user", "content": "the fox"}]
    expected = Generator.from_pretrained(folder).chat(messages, max_new_tokens=4)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert Generator.from_pretrained(folder).chat(messages, max_new_tokens=4) == expected


def test_generation_config_gives_the_defaults(folder):
    def tokens(**options):
        return (
            Generator.from_pretrained(folder).generate("the", max_new_tokens=12, seed=1, **options).token_ids
        )

    settings = folder / "generation_config.json"
    greedy, warm, cool = tokens(), tokens(temperature=1), tokens(temperature=0.6, top_p=0.8)
    assert greedy != warm != cool != greedy
    assert tokens(top_p=1) == warm, "a filter turns sampling on, and there is no hidden top-k"
    edit_json(settings, temperature=0.6, top_p=0.8, top_k=0)
    assert tokens() == greedy
    assert tokens(min_p=0) == cool
    edit_json(settings, do_sample=True)
    assert tokens() == cool
    assert tokens(temperature=0) == greedy
    edit_json(settings, eos_token_id=[1, cool[2]])
    assert tokens() == cool[: cool.index(cool[2]) + 1]
    edit_json(settings, num_beams=4)
    with pytest.warns(UserWarning, match="ignores num_beams"):
        tokens()
    edit_json(settings, top_p=8)
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p is 8"):
        tokens()


LOAD_EACH = """
import resource, sys, fastlm.generation
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for folder in sys.argv[1:]:
    try:
        fastlm.Generator.from_pretrained(folder, device="cpu")
    except ValueError as error:
        print(error)
"""


def test_absurd_sizes_are_refused_before_they_are_allocated(tmp_path):
    keys = {
        "gpt2": ["n_layer", "n_embd", "n_inner", "vocab_size", "n_positions"],
        "mistral": ["num_hidden_layers", "hidden_size", "vocab_size", "head_dim", "max_position_embeddings"],
    }
    claims = [(family, {key: 10**12}, f"{key} is {10**12}") for family in keys for key in keys[family]]
    # These pass for a config, and only the weights give them away.
    claims += [("gpt2", {key: 2**28}, "has shape") for key in keys["gpt2"][1:]]
    claims += [
        ("gpt2", {"n_layer": 100}, "has no tensor"),
        ("mistral", {"hidden_size": 2**28, "intermediate_size": 2**28, "vocab_size": 2**28}, "has shape"),
        ("mistral", {"num_attention_heads": 2**28, "head_dim": 2**28}, "head_size is"),
    ]
    folders = [tmp_path / str(index) for index in range(len(claims))]
    for folder, (family, changes, _) in zip(folders, claims, strict=True):
        tiny_model(family).save_pretrained(folder)
        edit_json(folder / "config.json", **changes)
    result = subprocess.run(
        [sys.executable, "-c", LOAD_EACH, *folders],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    for line, (_, _, message) in zip(result.stdout.splitlines(), claims, strict=True):
        assert message in line


def test_a_hub_models_files_come_from_one_commit_and_a_known_gap_is_not_asked_for(tmp_path, monkeypatch):
    commit = "a" * 40
    repository = tmp_path / "models--some--model"
    (repository / ".no_exist" / commit).mkdir(parents=True)
    (repository / ".no_exist" / commit / "absent.json").touch()
    asked = []

    def download(name, file, revision):
        asked.append((file, revision))
        return repository / "snapshots" / commit / file

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    checkpoint = Checkpoint("some/model")
    assert checkpoint.find("absent.json") is None
    assert checkpoint.find("tokenizer.json") == checkpoint.folder / "tokenizer.json"
    assert asked == [("config.json", None), ("tokenizer.json", commit)]
