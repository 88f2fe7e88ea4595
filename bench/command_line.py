"""`fastlm generate --prompts` against the same job in a transformers script, each from start to exit."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
JOBS = 6
RIVAL = """
import sys, transformers
name, path, count = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained(name)
batch = tokenizer(open(path).read().splitlines(), padding=True, return_tensors="pt")
ids = model.generate(**batch, max_new_tokens=int(count), min_new_tokens=int(count))
print(tokenizer.batch_decode(ids))
"""


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    print("| prompts x words, new tokens | fastlm | rival's time / fastlm's |\n|---|--:|--:|")
    for _ in range(JOBS):
        prompts, count = round(100 ** random.random()), round(100 ** random.random())
        length = round((2000 / prompts) ** random.random())
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
            file.writelines(" ".join(random.choices(words, k=length)) + "\n" for _ in range(prompts))
            file.flush()
            options = ["--model", MODEL, "--device", "cpu", "--max-new-tokens", count, "--ignore-eos"]
            ours = seconds("-m", "fastlm", "generate", *options, "--prompts", file.name)
            theirs = seconds("-c", RIVAL, MODEL, file.name, count)
        print(f"| {prompts} x {length}, {count} | {ours:.1f} s | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
