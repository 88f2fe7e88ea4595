"""Times the Generator beside llama.cpp, OpenVINO GenAI and CTranslate2 on real checkpoints, in turns."""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download

from fastlm.models import Config

ROUNDS = 5
ENGINES = Path(__file__).with_name("engines.py")
# OpenVINO takes its 16-bit GGUF as float16, and CTranslate2 has no 16-bit weights on the CPU. Q8_0 is lossy.
SMOLLM2_RIVALS = ("llama.cpp bf16", "OpenVINO f16", "llama.cpp q8_0")
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": SMOLLM2_RIVALS,
    "HuggingFaceTB/SmolLM2-360M-Instruct": SMOLLM2_RIVALS,
    "openai-community/gpt2": ("llama.cpp f32", "CTranslate2 f32"),
}


class Case(NamedTuple):
    name: str
    batch: int
    prompt: int
    new_tokens: int

    def rate(self, first: float, last: float) -> float:
        if self.new_tokens == 1:
            return self.prompt / last
        return self.batch * (self.new_tokens - 1) / (last - first)


CASES = (
    Case("decode, batch 1", 1, 16, 64),
    Case("decode, batch 16", 16, 16, 32),
    Case("prefill of 512", 1, 512, 1),
    Case("decode after 4,096", 1, 4096, 32),
)


def ask(process: subprocess.Popen[str], request: object) -> list[float]:
    assert process.stdin and process.stdout
    time.sleep(0.1)  # for the last engine's threads to stop spinning
    print(json.dumps(request), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        raise SystemExit(f"this failed, and its log is in the last folder: {process.args}")
    return json.loads(answer)


def lines(model: str, python: str, work: Path, cases: list[Case]) -> Iterator[str]:
    folder = snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
    )
    config = Config.from_dict(json.loads(Path(folder, "config.json").read_bytes()))
    work.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        engines = {}
        for name in ("fastlm", *MODELS[model]):
            command = [sys.executable if name == "fastlm" else python, ENGINES, name, folder, work]
            log = stack.enter_context((work / f"{name}.log").open("w"))
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
            engines[name] = stack.enter_context(process)
            ask(process, [[list(range(100, 116))], 8])
        for case in (case for case in cases if case.prompt < config.context):
            rates: dict[str, list[float]] = {name: [] for name in engines}
            for _ in range(1 + (ROUNDS if case.prompt < 1024 else 2)):
                prompts = [
                    random.choices(range(100, config.vocab_size - 1), k=case.prompt)
                    for _ in range(case.batch)
                ]
                for name, process in engines.items():
                    rates[name].append(case.rate(*ask(process, [prompts, case.new_tokens])))
            ours, *others = (statistics.median(each[1:]) for each in rates.values())  # the first warms up
            rivals = [f"{name} {ours / rate:.2f}x" for name, rate in zip(MODELS[model], others, strict=True)]
            yield f"| {model.partition('/')[2]}, {case.name} | {ours:,.0f} | {', '.join(rivals)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    parser.add_argument(
        "python", help="of an environment with the rivals; LLAMA_CPP names llama.cpp's source"
    )
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("-k", metavar="TEXT", default="", help="run the cases whose name holds this")
    parser.add_argument(
        "--work", type=Path, default=Path("build/peers"), help="for converted models and logs"
    )
    options = parser.parse_args()
    cases = [case for case in CASES if options.k in case.name]
    print("| case | fastlm, tokens/s | rival's time / fastlm's |\n|---|--:|---|")
    for model in options.model or MODELS:
        for line in lines(model, options.python, options.work / model, cases):
            print(line, flush=True)


main()
