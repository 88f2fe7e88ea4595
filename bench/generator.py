"""What only a real checkpoint shows: speculation's gain, the time to a first token, and peak memory."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import fastlm
from fastlm.models.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 5
TURNS, TURN_TOKENS = 12, 16


def speculation_gain(
    plain: fastlm.Generator, drafting: fastlm.Generator, prompt: Any, **options: Any
) -> float:
    """The two streams take turns, after their first token."""
    seconds = [0.0, 0.0]
    options |= {"max_new_tokens": 1 + TURNS * TURN_TOKENS, "ignore_eos": True}
    for seed in range(ROUNDS):
        streams = [each.stream(prompt, seed=seed, **options) for each in (plain, drafting)]
        assert next(streams[0]) == next(streams[1])
        for _ in range(TURNS):
            chunks = []
            for index, stream in enumerate(streams):
                start = time.perf_counter()
                chunks.append([next(stream) for _ in range(TURN_TOKENS)])
                seconds[index] += time.perf_counter() - start
            assert chunks[0] == chunks[1]
    return seconds[0] / seconds[1]


def first_output(*arguments: str) -> tuple[float, float]:
    """Of a new Python: the median seconds to its first byte, and its peak megabytes."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            assert process.stdout and process.stdout.read(1)
            seconds.append(time.perf_counter() - start)
            status = Path(f"/proc/{process.pid}/status").read_text()
            process.kill()
    return statistics.median(seconds), int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def main() -> None:
    checkpoint = Checkpoint(MODEL)
    plain, drafting = (
        fastlm.Generator.from_pretrained(MODEL, device="cpu", reuse_prefixes=False, speculate=speculate)
        for speculate in (False, True)
    )
    passage = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())[200:1300]
    quote = f"Original:\n{passage}\n\nThe same text again:\n{passage[:40]}"
    story = plain.chat_prompt([{"role": "user", "content": "Write a story about a lighthouse."}])
    print(f"speculation, quoting a passage: {speculation_gain(plain, drafting, quote, temperature=0):.2f}x")
    print(
        f"speculation, free text: {speculation_gain(plain, drafting, story, temperature=0.8, top_p=0.9):.2f}x"
    )

    idle_seconds, idle = first_output("-c", "import time, torch; print(); time.sleep(9)")
    seconds, peak = first_output("-m", "fastlm", "generate", "--model", MODEL, "--device", "cpu", "Once upon")
    weights = os.path.getsize(checkpoint.require("model.safetensors")) / 1e6
    print(f"first token after {seconds:.2f} s, of which importing torch takes {idle_seconds:.2f} s")
    print(f"peak memory beyond torch's: {peak - idle:.0f} MB, {(peak - idle) / weights:.2f}x the checkpoint")


if __name__ == "__main__":
    main()
