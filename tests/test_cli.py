"""The fastlm command."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from fastlm import Generator, backends, cli, validation
from fastlm.cli.terminal import CONTROLS
from fastlm.generation import Chunk
from fastlm.generation.tokenizer import Tokenizer
from tests.tiny_models import save_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_checkpoint(folder)
    return folder


@pytest.fixture(scope="module")
def generator(folder):
    return Generator.from_pretrained(folder, device="cpu")


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(command, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8"))
        model = [] if command in ("info", "check") else ["--model", str(folder), "--device", "cpu"]
        try:
            status = cli.main([command, *model, *map(str, arguments)])
        except SystemExit as refusal:
            status = refusal.code
        return status, *capsys.readouterr()

    return run


def shown(text):
    return text.translate(CONTROLS) + "\n"


def test_generate(run, generator):
    expected = generator.generate("the fox", max_new_tokens=9, temperature=0.8, top_p=0.9, seed=4)
    options = ["--max-new-tokens", 9, "--temperature", 0.8, "--top-p", 0.9, "--seed", 4]
    status, out, err = run("generate", *options, "the fox")
    assert (status, out) == (0, shown(expected.text))
    assert re.search(r"9 tokens, [\d.]+ tokens/s, .*float32, back end \w+", err)
    assert run("generate", *options, "-", stdin=b"the fox")[1] == out


def results_of(out):
    return sorted(map(json.loads, out.splitlines()), key=lambda result: result["line"])


@pytest.mark.parametrize("saved", [b"the fox\n\nthe\x1bdog\n", b"\xef\xbb\xbfthe fox\r\n \r\nthe\x1bdog"])
def test_a_file_of_plain_prompts(run, generator, saved):
    prompts = ["the fox", "the\x1bdog"]
    expected = generator.generate(prompts, max_new_tokens=5, top_p=0.9, seed=3)
    status, out, _ = run(
        "generate", "--prompts", "-", "--max-new-tokens", 5, "--top-p", 0.9, "--seed", 3, stdin=saved
    )
    assert status == 0
    assert results_of(out) == [
        {"line": line, "input": {"prompt": prompt}, **completion._asdict()}
        for line, prompt, completion in zip((1, 3), prompts, expected, strict=True)
    ]


def test_each_prompt_of_a_file_is_tokenized_once(run):
    with mock.patch.object(Tokenizer, "encode", autospec=True, side_effect=Tokenizer.encode) as encode:
        assert run("generate", "--prompts", "-", "--max-new-tokens", 1, stdin=b"the fox\nthe dog")[0] == 0
    assert [call.args[1] for call in encode.call_args_list] == ["the fox", "the dog"]


def test_the_seeds_of_a_file_wrap_round_like_the_generators(run, generator):
    expected = generator.generate(["the", "the"], max_new_tokens=5, top_p=0.9, seed=2**64 - 1)
    options = ["--max-new-tokens", 5, "--top-p", 0.9, "--seed", 2**64 - 1]
    _, out, _ = run("generate", "--prompts", "-", *options, stdin=b"the\nthe")
    assert [result["token_ids"] for result in results_of(out)] == [each.token_ids for each in expected]


def test_a_bad_option_in_a_file_shows_before_the_model_is_loaded(run):
    arguments = ["--model", "./absent", "--prompts", "-", "--format", "jsonl"]
    assert "line 2: top_k is 0" in run("generate", *arguments, stdin=b'"a"\n{"prompt": "a", "top_k": 0}')[2]


def test_json_lines_have_their_own_options_and_are_written_when_ready(run, generator, tmp_path):
    messages = [{"role": "user", "content": "hum"}]
    lines = [
        {"prompt": "the", "max_new_tokens": 9, "id": 7, "stop": "\t\t"},
        {"messages": messages, "logprobs": True, "stop": "\t"},
        "a",
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    _, out, err = run("generate", "--prompts", tmp_path / "a.jsonl", "--max-new-tokens", 2, "--ignore-eos")
    first, second, third = results_of(out)
    assert json.loads(out.splitlines()[-1]) == first
    assert first["input"] == lines[0]
    assert first["text"] == generator.generate("the", max_new_tokens=9, ignore_eos=True).text
    assert second["logprobs"] == generator.chat(messages, max_new_tokens=2, logprobs=True).logprobs
    assert third["text"] == generator.generate("a", max_new_tokens=2).text
    assert "only copied to the results: id" in err


def test_chat_answers_once_or_holds_a_conversation(run, generator):
    messages = [{"role": "system", "content": "hum"}, {"role": "user", "content": "the fox"}]
    first = generator.chat(messages, max_new_tokens=6).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "the dog"}]
    second = generator.chat(messages, max_new_tokens=6).text
    options = ["--system", "hum", "--max-new-tokens", 6]
    assert run("chat", *options, "the fox", stdin=b"unread\n")[:2] == (0, shown(first))
    for saved in (b"the fox\n\nthe dog\n", b"\xef\xbb\xbfthe fox\r\nthe dog"):
        assert run("chat", *options, stdin=saved)[:2] == (0, shown(first) + shown(second))


@pytest.mark.parametrize("saved", [b"the fox\nthe dog\n", b"\xef\xbb\xbfthe fox\r\nthe dog\r\n"])
def test_perplexity(run, generator, tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    text = "the fox\nthe dog\n"
    expected = f"{generator.perplexity(text, 256):.3f}\n"
    assert run("perplexity", tmp_path / "text")[:2] == (0, expected)
    assert run("perplexity", "-", stdin=saved)[:2] == (0, expected)
    expected = f"{generator.perplexity(generator.tokenizer.encode(text)[:5], 3):.3f}\n"
    assert run("perplexity", "--context", 3, "--max-tokens", 5, "-", stdin=saved)[1] == expected


def test_control_sequences_do_not_reach_the_terminal(run, monkeypatch):
    def stream(*_, **__):
        yield Chunk(0, "a\x1b", [5], None)
        yield Chunk(0, "[2J\x9b\x07\b\r\n\té", [6], "stop")

    monkeypatch.setattr(Generator, "stream", stream)
    assert run("generate", "the")[1] == "a\\x1b[2J\\x9b\\x07\\x08\n\té\n"
    assert "/\\x1b[2J" in run("generate", "--model", "/\x1b[2J", "the")[2]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["generate"], b"", "one of the arguments prompt --prompts is required"),
        (["generate", "--top-p", 2, "the"], b"", "top_p is 2.0"),
        (["generate", "--top-k", "many", "the"], b"", "--top-k"),
        (["generate", "--model", "./absent", "the"], b"", "./absent is not a folder"),
        (["generate", "--device", "abacus", "the"], b"", "device is 'abacus'"),
        (["generate", "7" * 300], b"", "300 tokens; the model's context is 256"),
        (["generate", "--prompts", "-"], b"\n", "holds no prompt"),
        (["generate", "--prompts", "-"], "the".encode("utf-16-le"), "line 1: a NUL"),
        (["generate", "--prompts", "-"], b"the\n" + b"7" * 300, "line 2: the prompt has 300 tokens"),
        (["generate", "--prompts", "-", "--format", "jsonl"], b'"a"\n{"prompt"', "line 2: Expecting"),
        (["generate", "--prompts", "-", "--format", "jsonl"], b'{"text": "a"}', 'either "prompt" or'),
        (
            ["generate", "--prompts", "-", "--format", "jsonl"],
            b'{"prompt": 5}',
            "line 1: the prompt is 5",
        ),
        (
            ["generate", "--prompts", "-", "--format", "jsonl"],
            b'{"prompt": "a", "top_p": 2}',
            "line 1: top_p is 2",
        ),
        (
            ["generate", "--prompts", "-", "--format", "jsonl"],
            b'{"prompt": "a", "id": NaN}',
            "line 1: Out of range",
        ),
        (["perplexity", "absent.txt"], b"", "absent.txt"),
        (["perplexity", "-"], b"", "0 tokens"),
        (["perplexity", "-"], b"one\ncaf\xe9s", "not UTF-8 (line 2"),
        (["perplexity", "-"], "the fox".encode("utf-16-le"), "as in UTF-16"),
        (["perplexity", "--context", 0, "-"], b"", "at least 2"),
    ],
)
def test_an_error_is_one_line(run, arguments, stdin, message):
    status, out, err = run(*arguments, stdin=stdin)
    assert status != 0
    assert out == ""
    assert err.startswith("fastlm: error: ")
    assert err.count("\n") == 1
    assert message in err


def test_ctrl_c(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fastlm.generation.step.DecodeStep.run", interrupt)
    assert run("generate", "the") == (130, "", "\n")


def test_a_closed_pipe(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastlm", "generate", "--model", folder, "--device", "cpu", "the"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=Path(__file__).parents[1])
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_info_says_why_a_back_end_is_missing(run):
    status, out, _ = run("info")
    assert status == 0
    for name in backends.NAMES:
        (line,) = [line for line in out.splitlines() if line.startswith(name)]
        assert ("not available" in line) == bool(backends.missing(name))
        assert (backends.missing(name) or "") in line


@pytest.mark.parametrize(
    ("outcomes", "status", "expected"),
    [
        ([True, True], 0, "2 checks passed, 0 failed\n"),
        ([True, False], 1, "FAILED cpu softmax wide: off by 1\n1 checks passed, 1 failed\n"),
        ([], 1, ""),
    ],
)
def test_check_fails_unless_kernels_ran_and_passed(run, monkeypatch, outcomes, status, expected):
    results = [validation.CheckResult("cpu", "softmax", "wide", passed, "off by 1") for passed in outcomes]
    monkeypatch.setattr(validation, "run_checks", lambda: iter(results))
    assert run("check")[:2] == (status, expected)
