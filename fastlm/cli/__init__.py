"""The `fastlm` command. Results go to stdout; progress, statistics and errors go to stderr."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from fastlm.cli.parser import build_parser
from fastlm.cli.terminal import INTERRUPTED, PIPE_CLOSED, report, write


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if argv is None:
        gc.freeze()  # each full collection would walk all of torch's objects, for a tenth of a second
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: report(f"warning: {message}")
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        write("\n", sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        report(f"error: {str(error) or type(error).__name__}")
        return 1
