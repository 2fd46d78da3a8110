"""The folder that a checkpoint is read from, on disk or on the Hub. Nothing outside it is ever opened."""

import glob
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..configuration.validation import MAX_CONFIG_BYTES, read_config_file

# For weight indexes and vocabularies. The largest published ones have 30 MB.
MAX_TABLE_BYTES = 128 << 20
LICENCE_WORDS = ("license", "licence", "notice", "copying", "policy")
SMALL_FILES = [
    *("*.json", "*.jinja", "merges.txt", "tokenizer.model", "*README.md"),
    *(f"*{spelling}*" for word in LICENCE_WORDS for spelling in (word, word.title(), word.upper())),
]
WEIGHTS_AND_CODE = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.py"]


def _is_hub_blob(path: Path) -> bool:
    return path.parent.name == "blobs" and path.parent.parent.name.startswith("models--")


class Source:
    """For a Hub repository, `folder` is its snapshot in the cache, and weights arrive only through `fetch`."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None, download_weights: bool = True):
        self.repo_id: str | None = None
        self.download_weights = download_weights
        path = Path(name).expanduser()
        if path.is_file():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds the config and the weights.")
        if not path.is_dir():
            self.repo_id = os.fspath(name)
            path = self._download_small_files(self.repo_id, revision)
        elif revision is not None:
            raise ValueError(f"`--revision` is for Hub repositories, but {name} is a folder.")
        self.folder = path.resolve()
        self.name = self.repo_id or self.folder.name

    @staticmethod
    def _download_small_files(repo_id: str, revision: str | None) -> Path:
        try:
            validate_repo_id(repo_id)
        except HFValidationError:
            raise FileNotFoundError(f"There is no folder {repo_id}.") from None
        try:
            patterns: dict[str, Any] = {"allow_patterns": SMALL_FILES, "ignore_patterns": WEIGHTS_AND_CODE}
            return Path(snapshot_download(repo_id, revision=revision, **patterns))
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise OSError(f"There is no folder {repo_id}, and the Hub gave no model of that name: {reason}") from error

    def fetch(self, names: Iterable[str]) -> None:
        """Downloads those of the files that the repository has."""
        wanted = [glob.escape(name) for name in names if not (self.folder / name).exists()]
        if self.repo_id and self.download_weights and wanted:
            snapshot_download(self.repo_id, revision=self.folder.name, allow_patterns=wanted)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.folder / name)

    def path(self, name: str) -> Path:
        """The file of that name, which may be a link only within the folder or into the Hub's cache."""
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ValueError(f"{name!r} points outside the folder {self.folder}.")
        path = self.folder / name
        if not path.is_file():
            raise FileNotFoundError(f"{path} is missing.")
        if not path.resolve().is_relative_to(self.folder):
            # Judged by the first hop, since the cache may in turn link a blob to a shared store.
            hop = path.parent / path.readlink() if path.is_symlink() else path
            hop = hop.parent.resolve() / hop.name
            if hop.is_relative_to(self.folder) or not _is_hub_blob(hop):
                raise ValueError(f"{path} links to {path.resolve()}, outside its folder. If it belongs, copy it in.")
        return path

    def read_json(self, name: str, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
        return read_config_file(self.path(name), max_bytes)
