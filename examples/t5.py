"""Translates or summarises with T5, an encoder-decoder that is told its task in words.

    python examples/t5.py --translate German --text "The house is small."
    python examples/t5.py --summarise --file examples/data/article.txt

A file is translated line by line, and summarised as a whole. The model is transformers' own, and
`fastlm.patch` moves it onto the kernels.
"""

from collections.abc import Sequence
from pathlib import Path

import checkpoints
import common
import files
import transformers

BATCH_SIZE = 8


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.command_line(__doc__, model="google/flan-t5-small")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--translate", metavar="LANGUAGE", help="from English; T5 knows German, French and Romanian best")
    add("--summarise", action="store_true")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--text", help="the input")
    add("--file", type=Path, help="the input, as a UTF-8 file")
    add = parser.add_argument
    add("--context", type=common.count, default=1024, help="the most tokens in an input")
    add("--max-new-tokens", type=common.count, default=128, help="the most tokens in an output")
    options = common.parse(parser, argv)

    if options.file is None:
        texts = {"--text": options.text}
    elif options.summarise:
        texts = {str(options.file): files.read_prose(options.file)}
    else:
        texts = {
            f"{options.file}, line {line}": text for line, text in files.read_lines(options.file).items()
        }
    task = "summarize: " if options.summarise else f"translate English to {options.translate}: "
    tokenizer = checkpoints.load_tokenizer(options.model)
    inputs = [tokenizer.encode(task + text, verbose=False) for text in texts.values()]
    for source, ids in zip(texts, inputs, strict=True):
        if len(ids) > options.context:
            raise ValueError(f"{source}: {len(ids)} tokens, and --context is {options.context}")

    model = checkpoints.load_patched(transformers.AutoModelForSeq2SeqLM, options)
    for start in common.progress(range(0, len(inputs), BATCH_SIZE), "batch"):
        batch = tokenizer.pad({"input_ids": inputs[start : start + BATCH_SIZE]}, return_tensors="pt")
        outputs = model.generate(**batch.to(options.device), max_new_tokens=options.max_new_tokens)
        common.say("\n".join(tokenizer.batch_decode(outputs, skip_special_tokens=True)))


if __name__ == "__main__":
    common.run(main)
