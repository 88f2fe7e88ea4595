"""Reads the user's UTF-8 files. A byte-order mark, line endings and blank lines change nothing."""

import csv
import io
import json
import unicodedata
from pathlib import Path

from fastlm.text_files import read_text

Pair = tuple[str, str]


def read_lines(path: Path) -> dict[int, str]:
    """By line number, the lines that are not blank, without the spaces around them."""
    lines = enumerate(_text(path).split("\n"), 1)
    return {number: line.strip() for number, line in lines if line.strip()}


def read_prose(path: Path) -> str:
    """The lines that are not blank, with their indentation."""
    return "\n".join(line.rstrip() for line in _text(path).split("\n") if line.strip())


def read_pairs(path: Path) -> dict[int, Pair]:
    """By line number, the prompt and the response of each line of JSON Lines."""
    expected = 'expected {"prompt": "...", "response": "..."} on each line'
    pairs = {}
    for number, line in read_lines(path).items():
        try:
            fields = json.loads(line)
            json.dumps(fields, ensure_ascii=False).encode()  # JSON can spell half a character
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path}, line {number}: {getattr(error, 'msg', error)}; {expected}") from error
        for key in ("prompt", "response"):
            if (
                not isinstance(fields, dict)
                or not isinstance(fields.get(key), str)
                or not fields[key].strip()
            ):
                raise ValueError(f'{path}, line {number}: there is no text under "{key}"; {expected}')
        pairs[number] = (fields["prompt"], fields["response"])
    return pairs


def read_labelled(path: Path, text_column: str, label_column: str) -> dict[int, Pair]:
    """By line number, the text and the label of each row of a CSV file. "Yes." and "yes" are one label."""
    lines = io.StringIO(_text(path)).readlines()
    columns = [text_column.strip().lower(), label_column.strip().lower()]
    start, delimiter, header = _find_header(path, lines, columns)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = {}
    number = start + 1  # where the next row starts
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header) :]):
                raise csv.Error(f"more cells than the header has; quote any text that holds {delimiter!r}")
            row = dict(zip(header, cells, strict=False))
            if any(cells) and [cell.lower() for cell in cells[: len(header)]] != header:
                for column in columns:
                    if not row.get(column):
                        raise csv.Error(f"the {column!r} cell is empty")
                label = unicodedata.normalize("NFKC", row[columns[1]]).lower()
                rows[number] = (row[columns[0]], label.rstrip(".") or label)
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, line {number}: {error}") from error
    if not rows:
        raise ValueError(f"{path} has no row under its header")
    return rows


def _find_header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns: its number, its delimiter and its names."""
    for number, line in enumerate(lines[:100], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            while header and not header[-1]:
                header.pop()
            if all(header.count(column) == 1 for column in columns):
                return number, delimiter, header
    raise ValueError(
        f"{path} has no header with one {columns[0]!r} and one {columns[1]!r} column (line 1 is "
        f"{lines[0].strip()!r:.60}); name yours with --text-column and --label-column"
    )


def _text(path: Path) -> str:
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text
