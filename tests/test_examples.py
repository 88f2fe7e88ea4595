"""Every example at a tiny size, on tiny random models."""

import importlib
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from fastlm import Generator, Transformer
from tests.support import watch_kernels
from tests.tiny_models import END, VOCAB_SIZE, save_checkpoint, tiny_model, transformers_tokenizer

transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
DATA = EXAMPLES / "data"
PHRASES = ["the quick brown fox", "jumps over the lazy dog", "while seven wizards", "hum about their garden"]


@pytest.fixture(autouse=True)
def as_a_script(monkeypatch):
    """One thread, like the subprocesses whose results are compared bit for bit."""
    monkeypatch.syspath_prepend(EXAMPLES)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def files():
    return importlib.import_module("files")


@pytest.fixture
def run(capsys):
    """Runs an example in this process, and returns what it printed."""

    def run(name, *arguments):
        main = importlib.import_module(name).main
        capsys.readouterr()
        importlib.import_module("common").run(lambda: main([*map(str, arguments), "--device=cpu"]))
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    rng = random.Random(0)
    path.write_text("".join(" ".join(rng.choices(PHRASES, k=2)) + "\n" for _ in range(300)))
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_checkpoint(folder)
    return folder


def in_a_process(*arguments):
    path = os.pathsep.join(map(str, [EXAMPLES, ROOT, ROOT / "kernels"]))
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    command = [sys.executable, *arguments, "--device=cpu"]
    return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)


def numbers(pattern, output):
    return [float(found) for found in re.findall(pattern, output, re.MULTILINE)]


def write_pairs(path, pairs):
    path.write_text("".join(json.dumps({"prompt": pair[0], "response": pair[1]}) + "\n" for pair in pairs))
    return path


SCRIPTS = sorted(path.stem for path in EXAMPLES.glob("*.py") if "__main__" in path.read_text())


@pytest.mark.parametrize("name", SCRIPTS)
def test_help(run, capsys, name):
    with pytest.raises(SystemExit, match=r"^0$"):
        run(name, "--help")
    assert f"python examples/{name}.py" in capsys.readouterr().out


ROWS = [("Good; very good, even", "yes"), ('A "bad"\nday', "no")]


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"Good; very good, even",yes\n"A ""bad""\nday",no',
        "\ufeffsep=;\r\nid;Label ;Text;;\r\n\r\n"
        '1;YES.;"Good; very good, even";;\r\n;;\r\n2; no;"A ""bad""\r\nday"',
        'My reviews\n\ntext\tlabel\nGood; very good, even\tyes\ntext\tlabel\n"A ""bad""\nday"\tno\n\n',
    ],
)
def test_a_csv_as_people_save_it(files, tmp_path, content):
    (tmp_path / "file").write_bytes(content.encode())
    assert list(files.read_labelled(tmp_path / "file", "text", "label").values()) == ROWS


def test_text_and_json_lines_as_people_save_them(files, tmp_path):
    for name, read in [("article.txt", files.read_prose), ("instructions.jsonl", files.read_pairs)]:
        (tmp_path / name).write_bytes(
            b"\xef\xbb\xbf" + (DATA / name).read_bytes().replace(b"\n", b" \r\n\r\n")
        )
        clean, saved = read(DATA / name), read(tmp_path / name)
        assert saved == clean if name == "article.txt" else list(saved.values()) == list(clean.values())


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("csv", b'text,label\n"a\nb",yes\n\nc, d,no\n', "line 5: more cells"),
        ("csv", b"text,label\na,yes\nb\n", "line 3: the 'label' cell is empty"),
        ("csv", b'text,label\n"a,yes\nb,no\n', "line 2: unexpected end"),
        ("csv", b"review,stars\na,1\n", "no header with one 'text'.*--text-column"),
        ("csv", b"text,label\na,yes\ncaf\xe9,no\n", r"not UTF-8 \(line 3"),
        ("csv", "text,label".encode("utf-16-le"), "line 1: a NUL"),
        ("csv", b"text,label\n", "no row"),
        ("jsonl", b" \n", "is empty"),
        ("jsonl", b'\n{"prompt": "a", "response": "b"},\n', "line 2: Extra data"),
        ("jsonl", b'{"prompt": "a", "response": 3}', 'line 1: there is no text under "response"'),
        ("jsonl", b'["a", "b"]', 'line 1: there is no text under "prompt"'),
        ("jsonl", b'{"prompt": "\\ud800", "response": "b"}', "line 1: .*surrogates"),
    ],
)
def test_a_faulty_file_ends_with_its_cause_and_line(run, tmp_path, kind, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(*(("bert", "--train") if kind == "csv" else ("encoder_decoder", "--pairs")), tmp_path / "file")


SMALL = ["--vocab-size=300", "--width=32", "--context=16", "--batch-size=8", "--learning-rate=0.01"]


def pretraining(text, output, *more):
    return [text, "--output", output, *SMALL, "--layers=1", "--steps=60", "--save-every=20", *more]


# The third save, that of step 40, dies with its files written and the old ones' names turned into links.
KILLED_WHILE_SAVING = """
import os, signal, sys, pretrain
replace, switches = os.replace, []
def replace_or_die(source, target):
    if str(target).endswith("killed/.fastlm-saving/current"):
        switches.append(target)
    if len(switches) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)
os.replace = replace_or_die
pretrain.main(sys.argv[1:])
"""


def test_pretraining_learns_and_resumes_exactly_after_a_kill(run, text, tmp_path):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    result = in_a_process("-c", KILLED_WHILE_SAVING, *pretraining(text, killed))
    assert result.returncode == -signal.SIGKILL, result.stderr
    assert "starting at step 20" in run("pretrain", *pretraining(text, killed))

    output = run("pretrain", *pretraining(text, whole))
    assert {path.name: path.read_bytes() for path in killed.iterdir()} == {
        path.name: path.read_bytes() for path in whole.iterdir()
    }
    perplexities = numbers(r"perplexity (.+)", output)
    assert len(perplexities) == 3 and perplexities[-1] < min(3, perplexities[0])
    assert (whole / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (
        Generator.from_pretrained(whole)
        .generate(" jumps over", max_new_tokens=6)
        .text.startswith(" the lazy")
    )
    assert transformers.AutoTokenizer.from_pretrained(whole).eos_token_id == 1
    with pytest.raises(SystemExit, match="has 32 as its width, not 64"):
        run("pretrain", *pretraining(text, whole, "--width=64"))


def test_pretraining_under_torchrun_is_one_process_with_the_whole_batch(run, text, tmp_path):
    options = ["--dropout=0", "--positions=sinusoidal", "--steps=10"]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    result = in_a_process(*launcher, EXAMPLES / "pretrain.py", *pretraining(text, tmp_path / "two", *options))
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("validation perplexity") == 1
    run("pretrain", *pretraining(text, tmp_path / "one", *options))
    one, two = (json.loads((tmp_path / name / "training.json").read_text()) for name in ("one", "two"))
    assert two["losses"] != one["losses"], "the first process sees only its share"
    assert two["validation"][0] == pytest.approx(one["validation"][0], rel=1e-4)


def test_pretraining_on_documents(run, text, llama, tmp_path):
    run("pretrain", *pretraining(text, tmp_path, "--documents", "--bfloat16", "--positions=learned"))
    completion = Generator.from_pretrained(tmp_path).generate("")
    assert completion.finish_reason == "stop"
    assert re.fullmatch(f"(({'|'.join(PHRASES)}) ?)+", completion.text)
    with pytest.raises(SystemExit, match="a model that this script did not train"):
        run("pretrain", *pretraining(text, llama))
    with pytest.raises(SystemExit, match=r"held-out part of the text has \d+ tokens"):
        run("pretrain", *pretraining(text, tmp_path / "other", "--context=1000"))


def test_packed_documents_do_not_see_each_other():
    model, options = tiny_model("gpt2"), mock.Mock(documents=True, device="cpu")
    alone = torch.tensor([[0, 5, 6, 1], [0, 7, 8, 1]])
    packed = importlib.import_module("pretrain").loss_of(model, alone.view(1, 8), options)
    assert_close(packed, model(alone, labels=alone).loss)


@pytest.mark.parametrize("lora", [[], ["--lora=8"]])
def test_instruction_tuning_teaches_the_responses(run, llama, tmp_path, lora):
    data = write_pairs(tmp_path / "data.jsonl", [("fox", "the garden"), ("dog", "seven wizards")] * 5)
    with watch_kernels(force=True) as kernels:
        output = run("finetune", data, "--model", llama, "--output", tmp_path, "--learning-rate=0.005", *lora)
    assert "attention_backward" in kernels
    before, after = numbers(r"perplexity \w+: (.+)", output)
    assert after < 1.5 and before > 100
    answers = Generator.from_pretrained(tmp_path).chat(
        [[{"role": "user", "content": prompt}] for prompt in ("fox", "dog")], max_new_tokens=20
    )
    assert [answer.text for answer in answers] == ["the garden", "seven wizards"]
    old, new = (load_file(folder / "model.safetensors")["model.norm.weight"] for folder in (llama, tmp_path))
    assert torch.equal(old, new) == bool(lora)


def test_only_responses_count_in_the_loss(tmp_path):
    finetune, tokenizer = importlib.import_module("finetune"), transformers_tokenizer()
    data = write_pairs(tmp_path / "data.jsonl", [("the quick brown fox", "dog"), ("hum", "seven wizards")])
    batch = finetune.collate(finetune.instructions(data, tokenizer, 100), "cpu")
    learned = {tokenizer.decode(labels[labels != -100]) for labels in batch["labels"]}
    assert learned == {"dog<|end|>", "seven wizards<|end|>"}
    with pytest.raises(ValueError, match=r"line 1: \d+ tokens, and --context is 10"):
        finetune.instructions(data, tokenizer, 10)


def test_fine_tuning_gpt2_on_text_with_lora(run, text, tmp_path):
    save_checkpoint(tmp_path / "base", "gpt2")
    options = ["--lora=4", "--context=16", "--steps=20", "--learning-rate=0.02"]
    output = run("finetune", text, "--model", tmp_path / "base", "--output", tmp_path / "tuned", *options)
    before, after = numbers(r"perplexity \w+: (.+)", output)
    assert after < before / 4
    merged = Generator.from_pretrained(tmp_path / "tuned").perplexity(text.read_text()[-1000:], 16)
    assert merged == pytest.approx(after, rel=0.2)


def save_tiny(folder, model_class, config):
    torch.manual_seed(0)
    model = model_class(config).eval()
    tokenizer = transformers_tokenizer()
    tokenizer.pad_token, tokenizer.mask_token = "<|start|>", "<|turn|>"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def bert_config():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return transformers.BertConfig(vocab_size=VOCAB_SIZE, initializer_range=0.2, **sizes)


def test_bert_fills_a_mask_as_transformers_does(run, tmp_path):
    model, tokenizer = save_tiny(tmp_path, transformers.BertForMaskedLM, bert_config())
    ids = tokenizer.encode("the quick<|turn|> fox")
    expected = model(torch.tensor([ids])).logits[0, ids.index(tokenizer.mask_token_id)].softmax(0).topk(5)
    with watch_kernels(force=True) as kernels:
        output = run("bert", "--model", tmp_path, "--fill", "the quick[MASK] fox")
    assert "attention" in kernels
    shares = numbers(r"([\d.]+)%", output.partition("[MASK]:")[2])
    assert shares == pytest.approx((100 * expected.values).tolist(), abs=0.06)
    with pytest.raises(SystemExit, match=r"no \[MASK\]"):
        run("bert", "--model", tmp_path, "--fill", "the fox")


@pytest.mark.parametrize("freeze", [[], ["--freeze"]])
def test_bert_learns_to_classify(run, tmp_path, freeze):
    save_tiny(tmp_path / "base", transformers.BertForPreTraining, bert_config())
    rows = [f"{word} {phrase};{word.upper()}" for word in ("fox", "dog") for phrase in PHRASES * 5]
    (tmp_path / "data.csv").write_text("\n".join(["text;label", *rows]))
    options = [
        "--output",
        tmp_path / "tuned",
        "--steps=30",
        "--learning-rate=0.02",
        "--predict=dog hum",
        *freeze,
    ]
    output = run("bert", "--model", tmp_path / "base", "--train", tmp_path / "data.csv", *options)
    assert "accuracy: 4 of 4" in output and re.search(r"^dog \d+%: dog hum", output, re.MULTILINE)
    old, new = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "tuned"))
    assert all(torch.equal(old[name], new[name]) for name in new if name in old) == bool(freeze)


def test_t5_writes_what_transformers_does(run, tmp_path):
    sizes = {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
        "initializer_factor": 3.0,
    }
    config = transformers.T5Config(vocab_size=VOCAB_SIZE, decoder_start_token_id=0, **sizes)
    model, tokenizer = save_tiny(tmp_path, transformers.T5ForConditionalGeneration, config)
    controls = importlib.import_module("common").CONTROLS

    def expected(prompt):
        ids = model.generate(torch.tensor([tokenizer.encode(prompt)]), max_new_tokens=6)
        return tokenizer.decode(ids[0], skip_special_tokens=True).translate(controls) + "\n"

    (tmp_path / "text").write_text("\n".join(PHRASES))
    options = ["--model", tmp_path, "--file", tmp_path / "text", "--max-new-tokens=6"]
    lines = [expected(f"translate English to German: {phrase}") for phrase in PHRASES]
    assert len(set(lines)) > 1
    with watch_kernels(force=True) as kernels:
        assert run("t5", "--translate=German", *options).endswith("".join(lines))
    assert "attention" in kernels
    assert run("t5", "--summarise", *options).endswith(expected("summarize: " + "\n".join(PHRASES)))


def test_the_original_transformer_learns_to_reverse(run, tmp_path):
    rng = random.Random(0)
    words = {"".join(rng.choices("abcdef", k=rng.randint(2, 3))) for _ in range(2000)}
    data = write_pairs(tmp_path / "data.jsonl", [(word, word[::-1]) for word in sorted(words)])
    options = ["--width=32", "--layers=1", "--steps=200", "--learning-rate=0.01", "--predict=bad"]
    with watch_kernels(force=True) as kernels:
        output = run("encoder_decoder", "--pairs", data, *options)
    assert "attention_backward" in kernels
    assert "bad -> dab" in output
    assert numbers(r"right: (\d+) of 26", output)[0] >= 23


def test_prompting_by_probabilities(run, llama, tmp_path):
    generator = Generator.from_pretrained(llama, device="cpu")
    (tmp_path / "data.csv").write_text("text,label\nfox,a\ndog,b\n")

    def share_of_first(prompt, labels):
        return torch.tensor(generator.score(prompt, labels)).softmax(0)[0].item()

    asked = '"hum" Overall, this review is'
    solved = '"fox" Overall, this review is a\n"dog" Overall, this review is b\n'
    output = run("prompting", "--model", llama, "--sentiment=hum")
    output += run(
        "prompting", "--model", llama, "--sentiment=hum", "--examples", tmp_path / "data.csv", "--shots=2"
    )
    expected = [
        share_of_first(asked, [" negative", " positive"]),
        share_of_first(solved + asked, [" a", " b"]),
    ]
    assert numbers(r"P\((?:negative|a)\) = (.+)", output) == pytest.approx(expected, abs=1e-3)

    guesses = [share_of_first(f'"{each}" Overall, this review is', [" a", " b"]) > 0.5 for each in PHRASES]
    rows = [f"{each},{'a' if guess else 'b'}" for each, guess in zip(PHRASES, guesses, strict=True)]
    (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows, "fox,a", "fox,b"]))
    assert "0-shot accuracy: 5 of 6" in run(
        "prompting", "--model", llama, "--evaluate", tmp_path / "data.csv"
    )


def test_prompting_by_continuation_cannot_steer_the_terminal(run, llama, tmp_path):
    prompts = []

    def generate(self, prompt, logits_processors, **options):
        prompts.append(prompt)
        ids = self.tokenizer.encode(prompt)
        first, second = (
            logits_processors(torch.tensor([each]), torch.zeros(1, 5)) for each in (ids, [*ids, 4])
        )
        assert first[0, END] == -math.inf and second[0, END] == 0
        return mock.Mock(text="\n \x1b[2Jfox\x9b\nQ: more")

    (tmp_path / "text").write_text("A fox.")
    solved = write_pairs(tmp_path / "data.jsonl", [("Who?", "A dog."), ("Why?", "No idea.")])
    with mock.patch.object(Generator, "generate", generate):
        options = ["--passage", tmp_path / "text", "--examples", solved, "--shots=1"]
        output = run("prompting", "--model", llama, "--answer=What?", *options)
        output += run("prompting", "--model", llama, "--summarise", tmp_path / "text")
    assert prompts == [
        "A fox.\n\nQuestion: Who?\nAnswer: A dog.\nQuestion: What?\nAnswer:",
        "A fox.\n\ntl;dr:",
    ]
    assert output == "\\x1b[2Jfox\\x9b\n" * 2


def test_ranking_is_by_perplexity(run, llama, tmp_path):
    (tmp_path / "corpus").write_text("\n\n".join(["x", *PHRASES]))
    output = run("prompting", "--model", llama, "--rank", tmp_path / "corpus")
    generator = Generator.from_pretrained(llama, device="cpu")
    expected = sorted((generator.perplexity(each, 64), 3 + 2 * index) for index, each in enumerate(PHRASES))
    assert numbers(r"^\S+\t(\d+)", output) == [*(line for _, line in expected), 1]


def test_the_sampling_plot_shows_the_models_distribution(run, llama, tmp_path):
    from matplotlib.figure import Figure

    with mock.patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as savefig:
        output = run("plot_sampling", r"the $\fox$", "--model", llama, "--output", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    ids = torch.tensor([transformers_tokenizer().encode(r"the $\fox$")])
    shares = (
        Transformer.from_pretrained(llama, device="cpu")(ids)
        .logits[0, -1]
        .softmax(0)
        .sort(descending=True)[0]
    )
    nucleus = int((shares.cumsum(0) < 0.9).sum()) + 1
    assert numbers(r"keeps (\d+)", output) == [VOCAB_SIZE, VOCAB_SIZE, 5, nucleus]
    _, sampled = savefig.call_args.args[0].axes[2].containers
    assert_close(
        torch.tensor(sampled.datavalues[:6]).float(),
        torch.cat([shares[:5] / shares[:5].sum(), torch.zeros(1)]),
    )


def test_every_compared_model_learns_without_seeing_the_future(run, text):
    output = run("compare_models", text, *SMALL, "--steps=60")
    perplexities = numbers(r"^\S+ +[\d,]+ +([\d.]+)$", output)
    # The choice of one phrase in four, which is some 6 tokens long, cannot be predicted.
    assert len(perplexities) == 4 and all(4 ** (1 / 8) < value < 2.5 for value in perplexities)


def test_the_n_gram_model_is_kneser_ney():
    model = importlib.import_module("compare_models").NGram([0, 1, 0, 1, 2, 1], vocab_size=4, order=2)
    # Token 1 ends 2 of the 4 different bigrams, and both bigrams that start with 0.
    unigram = (2 - 0.75 + 0.75 * 3 / 4) / 4
    assert model.probability([2, 0], 1) == pytest.approx((2 - 0.75 + 0.75 * unigram) / 2)
    for history in ([], [1], [3]):
        assert math.fsum(model.probability(history, token) for token in range(4)) == pytest.approx(1)


def test_the_code_on_the_training_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec("".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out == "b' three four'\n"
    assert (tmp_path / "counting" / "optimizer.pt").exists()
