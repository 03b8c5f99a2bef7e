"""Models in huggingface_hub's cache: which commit a path belongs to, and what an earlier download lacks.

The cache holds the files of a commit in `models--OWNER--NAME/snapshots/COMMIT`, and a branch's commit in `refs/BRANCH`.
"""

import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from qconvert import _os
from qconvert.checkpoint import folder
from qconvert.containers.files import read_json
from qconvert.errors import QConvertError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "spiece.model")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_IMPLIED_FILES = {
    _TOKENIZER_FILES: ("vocab_size", "text_config"),
    _PROCESSOR_FILES: ("vision_config", "audio_config", "image_size", "num_mel_bins"),
}
"""A model whose config has one of these keys is expected to have one of these files."""


@dataclass(frozen=True)
class Origin:
    """Where a file or folder in the cache came from."""

    repo: str
    commit: str
    snapshot: Path
    """The folder that stands for the repository's root."""


def origin(path: Path) -> Origin | None:
    """None for a path that is not in a Hub cache."""
    whole = Path(os.path.normpath(path.absolute()))  # `resolve` would follow a file's link out of its snapshot
    for snapshot in (whole, *whole.parents):
        if snapshot.parent.name == "snapshots" and (name := snapshot.parent.parent.name).startswith("models--"):
            return Origin(name.removeprefix("models--").replace("--", "/"), snapshot.name, snapshot)
    return None


class RepoCache:
    """The cached files of one repository."""

    def __init__(self, repo: str, cache_dir: str | Path | None) -> None:
        from huggingface_hub import constants

        self._repo, self._cache_dir = repo, Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        self._root = self._cache_dir / f"models--{repo.replace('/', '--')}"

    def commit(self, revision: str) -> str:
        """The commit that a branch or tag had when it was downloaded. Any other revision is returned as it is."""
        ref = self._root / "refs" / revision
        return ref.read_text(encoding="utf-8").strip() if ref.is_file() else revision

    def record(self, revision: str, commit: str) -> None:
        """Remember a branch's commit for offline runs. The cache may be read-only, and shared with other processes."""
        ref = self._root / "refs" / revision
        with suppress(OSError):
            if self.commit(revision) != commit:
                ref.parent.mkdir(parents=True, exist_ok=True)
                (new := ref.with_name(f".{uuid.uuid4().hex}")).write_text(commit, encoding="utf-8")
                _os.replace_file(new, ref)

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def has_weights(self, commit: str, within: PurePosixPath) -> bool:
        """Whether a weights file, or a folder with weights, has been downloaded."""
        path = self.snapshot(commit) / within
        return any(map(folder.holds_tensors, folder.list_files(path))) if path.is_dir() else path.is_file()

    def missing_files(self, commit: str, within: PurePosixPath) -> list[str]:
        """The side files that a cached folder lacks. Unless the repository's listing is cached, its config tells."""
        from huggingface_hub import errors, get_cached_repo_tree

        path = self.snapshot(commit) / within
        try:
            listed = get_cached_repo_tree(self._repo, revision=commit, cache_dir=self._cache_dir)
        except errors.CachedRepoTreeNotFoundError:
            return list(_implied_but_missing(path))
        paths = (PurePosixPath(file.path) for file in listed)
        names = [str(file.relative_to(within)) for file in paths if within in file.parents]
        weights = [name for name in names if folder.holds_tensors(name) or folder.is_index(name)]
        return [name for name in folder.split_others(sorted(names), weights)[0] if not (path / name).exists()]


def _implied_but_missing(path: Path) -> Iterator[str]:
    if (path / folder.PIPELINE_INDEX).exists() or (path / "adapter_config.json").exists():
        return  # their own files name their parts, and opening them reports those that are missing
    try:
        config = read_json(path / "config.json")
    except (OSError, QConvertError):
        yield "config.json"
        return
    for files, keys in _IMPLIED_FILES.items():
        if not config.keys().isdisjoint(keys) and not any((path / name).exists() for name in files):
            yield files[0]
