"""A source that is a base model with an adapter merged into it."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from qconvert.checkpoint.folder import holds_tensors
from qconvert.checkpoint.inputs import InputFiles
from qconvert.checkpoint.source import CONFIG, Checkpoint, pointer_warnings
from qconvert.containers.files import json_bytes
from qconvert.containers.safetensors import Header


@dataclass(frozen=True, kw_only=True)
class MergedCheckpoint(Checkpoint):
    """`path`, `side_files` and the shards' files are the base's. `name`, `config` and `tensors` are the fine-tune's."""

    adapter_path: Path
    """The adapter's local folder, which may be in the Hub cache."""
    base_id: str
    """The base's Hub id or path, as the user gave it or as the adapter records it."""
    adapter_weights: Header
    adapter_files: Mapping[str, Path]
    """The adapter's tokenizer and processor files, by their names in the output."""
    merge_notes: tuple[str, ...]

    @property
    def files(self) -> set[Path]:
        return super().files | {shard.file for shard in (*self.shards, self.adapter_weights)}

    @property
    def adapter_inputs(self) -> list[Path]:
        return [self.adapter_weights.file, self.adapter_path / "adapter_config.json", *self.adapter_files.values()]

    @property
    def notes(self) -> list[str]:
        return [*self.merge_notes, *super().notes, *pointer_warnings(self.adapter_path, self.adapter_files)]


def input_files(source: Checkpoint) -> InputFiles:
    """The files that a source is read from."""
    own = InputFiles.of([source.path], source.shards, source.side_paths)
    if not isinstance(source, MergedCheckpoint):
        return own
    adapter = InputFiles.of([], [source.adapter_weights], source.adapter_inputs)
    return replace(own, roots=(*own.roots, source.adapter_path), stamps={**own.stamps, **adapter.stamps})


@contextmanager
def config_folder(source: Checkpoint) -> Iterator[Path]:
    """A folder with the source's config and tokenizer. That of a merged source is temporary."""
    root = source.path if source.is_folder else source.path.parent
    if not isinstance(source, MergedCheckpoint):
        yield root
        return
    files = {name: root / name for name in source.side_files if not holds_tensors(name)} | dict(source.adapter_files)
    with tempfile.TemporaryDirectory(prefix="qconvert-") as scratch:
        for name, file in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, Path(scratch, name))
        if source.config is not None:
            Path(scratch, CONFIG).write_bytes(json_bytes(source.config))
        yield Path(scratch)
