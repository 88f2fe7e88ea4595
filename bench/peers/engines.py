"""Runs one engine: `python engines.py NAME MODEL_FOLDER WORK_FOLDER`, in an environment that has it.

For each line [prompts, new tokens] that it reads, it answers [seconds to the first token, to the last].
fastlm samples with top-p; the others decode greedily, which costs less.
"""

import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Prompts = list[list[int]]
Engine = Callable[[Prompts, int], tuple[float, float]]

THREADS = len(os.sched_getaffinity(0))


def fastlm_engine(model: str, work: Path, precision: str) -> Engine:
    import fastlm

    generator = fastlm.Generator.from_pretrained(model, device="cpu", reuse_prefixes=False, speculate=False)

    def generate(prompts: Prompts, count: int) -> tuple[float, float]:
        start = time.perf_counter()
        stream = generator.stream(prompts, max_new_tokens=count, top_p=0.9, ignore_eos=True)
        times = [time.perf_counter() - start for _ in stream]
        assert len(times) == len(prompts) * count
        return times[len(prompts) - 1], times[-1]

    return generate


def gguf(model: str, work: Path, precision: str) -> str:
    path = work / f"{precision}.gguf"
    if not path.exists():
        from transformers import AutoModelForCausalLM, AutoTokenizer

        for kind in (AutoModelForCausalLM, AutoTokenizer):  # the converter refuses GPT-2's stored masks
            kind.from_pretrained(model).save_pretrained(work / "saved")
        converter = Path(os.environ["LLAMA_CPP"]) / "convert_hf_to_gguf.py"
        partial = path.with_suffix(".partial")
        subprocess.run(
            [sys.executable, converter, work / "saved", "--outtype", precision, "--outfile", partial],
            check=True,
        )
        partial.rename(path)
    return str(path)


def llama_cpp_engine(model: str, work: Path, precision: str) -> Engine:
    from llama_cpp import llama_cpp as api

    api.llama_backend_init()
    weights = api.llama_model_load_from_file(
        gguf(model, work, precision).encode(), api.llama_model_default_params()
    )
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(weights))

    def generate(prompts: Prompts, count: int) -> tuple[float, float]:
        settings = api.llama_context_default_params()
        settings.n_seq_max = len(prompts)
        settings.n_ctx = settings.n_batch = len(prompts) * (len(prompts[0]) + count + 256)
        settings.n_threads = settings.n_threads_batch = THREADS
        context = api.llama_init_from_model(weights, settings)
        batch = api.llama_batch_init(settings.n_batch, 0, 1)
        rows, position, times = prompts, 0, []
        start = time.perf_counter()
        for _ in range(count):
            length = len(rows[0])
            batch.n_tokens = len(rows) * length
            for place in range(batch.n_tokens):
                row, column = divmod(place, length)
                batch.token[place], batch.pos[place] = rows[row][column], position + column
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, row
                batch.logits[place] = column == length - 1
            assert api.llama_decode(context, batch) == 0
            logits = np.ctypeslib.as_array(api.llama_get_logits(context), (len(rows), vocabulary))
            rows, position = logits.argmax(1)[:, None].tolist(), position + length
            times.append(time.perf_counter() - start)
        api.llama_batch_free(batch)
        api.llama_free(context)
        return times[0], times[-1]

    return generate


def openvino_engine(model: str, work: Path, precision: str) -> Engine:
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 8192
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        gguf(model, work, precision), scheduler, "CPU", {"INFERENCE_NUM_THREADS": THREADS}
    )
    requests = itertools.count()

    def generate(prompts: Prompts, count: int) -> tuple[float, float]:
        settings = openvino_genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        start = time.perf_counter()
        handles = [
            pipeline.add_request(next(requests), openvino.Tensor(np.array([prompt], np.int64)), settings)
            for prompt in prompts
        ]
        times = []
        while pipeline.has_non_finished_requests():
            pipeline.step()
            times.append(time.perf_counter() - start)
        assert all(len(handle.read_all()[0].generated_ids) == count for handle in handles)
        return times[-count], times[-1]

    return generate


def ctranslate2_engine(model: str, work: Path, precision: str) -> Engine:
    import ctranslate2

    folder = work / "ctranslate2"
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(model).convert(str(folder), force=True)
    generator = ctranslate2.Generator(str(folder), compute_type="float32", intra_threads=THREADS)
    words = json.loads((folder / "vocabulary.json").read_bytes())

    def generate(prompts: Prompts, count: int) -> tuple[float, float]:
        texts = [[words[token] for token in prompt] for prompt in prompts]
        times: list[float] = []
        start = time.perf_counter()
        generator.generate_batch(
            texts,
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
            callback=lambda _: times.append(time.perf_counter() - start),
        )
        assert len(times) == len(prompts) * count
        return times[len(prompts) - 1], times[-1]

    return generate


ENGINES = {
    "fastlm": fastlm_engine,
    "llama.cpp": llama_cpp_engine,
    "OpenVINO": openvino_engine,
    "CTranslate2": ctranslate2_engine,
}


def main(name: str, model: str, work: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print
    kind, _, precision = name.partition(" ")
    engine = ENGINES[kind](model, Path(work), precision)
    for line in sys.stdin:
        print(json.dumps(engine(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
