"""The files of a checkpoint, in a folder or on the Hugging Face hub. Code and pickles are never read."""

import json
import os
import re
from pathlib import Path

from fastlm.models.settings import Settings

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class Checkpoint:
    """A folder, or else the name of a model on the hub, whose files are downloaded as they are asked for."""

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not os.fspath(name_or_folder):
            raise ValueError(f"the model is {name_or_folder!r}; expected a folder or a name on the hub")
        self.name = os.fspath(name_or_folder)
        self.folder = Path(os.path.expanduser(self.name))
        self.is_local = self.folder.is_dir()
        if self.is_local:
            return
        if self.folder.exists():
            raise NotADirectoryError(f"{self.name} is a file; expected the folder that holds config.json")
        config = self._download("config.json", None) if isinstance(name_or_folder, str) else None
        if config is None:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and no model of that name could be fetched from the "
                "Hugging Face hub; check the name and the connection"
            )
        self.folder = config.parent

    def find(self, file: str) -> Path | None:
        path = self.folder / file
        if path.is_file():
            return path
        # The folder is named after its commit. Every file comes from that one, even if a newer is pushed.
        return None if self.is_local else self._download(file, self.folder.name)

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise FileNotFoundError(f"{self.name} has no {file}")
        return path

    def settings(self, file: str) -> Settings:
        return read_settings(self.require(file))

    def optional_settings(self, file: str) -> Settings:
        path = self.find(file)
        return Settings({}, file) if path is None else read_settings(path)

    def _download(self, file: str, commit: str | None) -> Path | None:
        # Imported here because it is slow to import, and a folder does not need it.
        from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

        if commit and try_to_load_from_cache(self.name, file, revision=commit) is _CACHED_NO_EXIST:
            return None
        try:
            return Path(hf_hub_download(self.name, file, revision=commit))
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated; accept its terms on the Hugging Face hub and run `hf auth login`"
            ) from error
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
            return None
        except Exception as error:  # the hub's HTTP library has errors of its own
            raise OSError(f"{file} of {self.name} could not be downloaded: {error}") from error


def read_settings(path: Path) -> Settings:
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    return Settings(values, path.name)


def shard_names(index: Path) -> list[str]:
    shards = read_settings(index).section("weight_map")
    for key, shard in shards.values.items():
        if not isinstance(shard, str) or not re.fullmatch(r"[^/\\:\0]+\.safetensors", shard):
            raise shards.error(key, "the name of a .safetensors file in the checkpoint's own folder")
    return sorted(set(shards.values.values()))
