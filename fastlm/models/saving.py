"""Replaces the several files of a checkpoint in one step, in a folder that may hold other files too.

A rename changes one name only. So each name first becomes a symbolic link to `WORK/current/name`, where
`current` is a link to a folder of the old files. One rename turns `current` to the new files, which then
take the links' places. At every moment all the names lead to the old files or all to the new, and a name that
leads nowhere is an absent file to any reader. The next save tidies up after one that was killed.
"""

import contextlib
import fcntl
import json
import os
import shutil
import threading
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fastlm.models.checkpoint import INDEX, WEIGHTS, read_settings, shard_names

WORK = ".fastlm-saving"
CURRENT = Path(WORK, "current")
# Left over from an older tokenizer, these would be read as part of the new one.
TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")

_held: set[tuple[int, Path]] = set()  # (thread, folder) for each save under way


@contextlib.contextmanager
def staged_checkpoint(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty folder. When the block ends, the files written there replace `folder`'s all at once.

    An error or a kill at any point leaves the old checkpoint or the new one whole. New weights remove the old
    ones' shards, and a new tokenizer the old one's settings; no other file is touched.

    Example:
        with staged_checkpoint("my-model") as stage:
            model.save_pretrained(stage)
            tokenizer.save_pretrained(stage)
    """
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ValueError(f"folder is {folder!r}; expected the path of a folder")
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _settle(folder)
        _refuse_foreign_config(folder / "config.json")
        stage = folder / WORK / "new"
        try:
            stage.mkdir(parents=True)
            yield stage
            _switch(folder, stage)
        finally:
            _settle(folder)


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _refuse_foreign_config(path: Path) -> None:
    with contextlib.suppress(ValueError):
        if not path.exists() or read_settings(path).get("model_type"):
            return
    raise FileExistsError(f"{path} is not a model's config, and saving would replace it; use another folder")


def _replaced_names(folder: Path, stage: Path) -> list[str]:
    names = {path.name for path in stage.iterdir()}
    if names & {WEIGHTS, INDEX}:
        names |= {WEIGHTS, INDEX}
        with contextlib.suppress(FileNotFoundError, ValueError):  # only an index says which files are shards
            names.update(shard_names(folder / INDEX))
    if "tokenizer.json" in names:
        names.update(TOKENIZER_FILES)
    for name in names:
        if (folder / name).is_dir() or (stage / name).is_dir():
            raise IsADirectoryError(f"{name} is a folder; a checkpoint in {folder} can only replace files")
    return sorted(name for name in names if (folder / name).exists() or (stage / name).exists())


def _switch(folder: Path, stage: Path) -> None:
    names = _replaced_names(folder, stage)
    for path in stage.iterdir():
        # safetensors makes its files private. Each gets the mode of the one it replaces, or the umask's.
        like = folder / path.name if (folder / path.name).exists() else stage
        with contextlib.suppress(OSError):
            path.chmod(like.stat().st_mode & 0o666)
    _sync(*stage.iterdir(), stage)
    old = folder / WORK / "old"
    old.mkdir()
    try:
        (folder / CURRENT).symlink_to(old.name)
    except OSError:
        _replace_one_by_one(folder, stage, names)
        return

    def link(path: Path, target: Path | str) -> None:
        spare = folder / WORK / "link"
        spare.symlink_to(target)
        spare.replace(path)

    for name in names:
        if (folder / name).exists():
            try:
                os.link((folder / name).resolve(), old / name)
            except OSError:  # the file is on another device, or this one has no hard links
                shutil.copy2(folder / name, old / name)
                _sync(old / name)
    _sync(old, folder / WORK)
    for name in names:
        link(folder / name, CURRENT / name)
    _sync(folder)
    link(folder / CURRENT, stage.name)
    _sync(folder / WORK)


def _replace_one_by_one(folder: Path, stage: Path, names: list[str]) -> None:
    warnings.warn(
        "this file system has no symbolic links, so a checkpoint's files are replaced one by one",
        stacklevel=1,
    )
    stale = [name for name in names if not (stage / name).exists()]
    for path in list(stage.iterdir()):
        path.replace(folder / path.name)
    for name in stale:
        (folder / name).unlink()


def _settle(folder: Path) -> None:
    """Puts in each link's place the file that it leads to, and clears the rest away."""
    if not (folder / WORK).exists():
        return
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == CURRENT / path.name:
            if path.exists():
                (folder / CURRENT / path.name).replace(path)
            else:
                path.unlink()
    _sync(folder)
    shutil.rmtree(folder / WORK)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Waits for other threads and processes. A thread's own second save would wait for ever."""
    key = (threading.get_ident(), folder.resolve())
    if key in _held:
        raise ValueError(f"{folder} is already being saved; inside staged_checkpoint, save to the stage")
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(*paths: Path) -> None:
    """Waits for the disk, so that a power cut cannot undo an earlier step and keep a later one."""
    for path in paths:
        with _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError:
                if not path.is_dir():  # some file systems cannot sync a folder
                    raise
