"""Streams records with the `datasets` library, from a file, a folder or the Hugging Face Hub."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from qconvert.containers.files import is_lfs_pointer
from qconvert.errors import QConvertError, first_line, require_extra
from qconvert.fields import Json

BUILDERS = {
    ".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet",
    ".arrow": "arrow",
}  # fmt: skip
PLAIN_TEXT = (".txt", ".md")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[\w.-]*))?(:(?P<split>[\w.]+))?(@(?P<revision>.+))?")
_ROWS_AT_ONCE = 64
_SAVE_TO_DISK_FILES = ("state.json", "dataset_dict.json")


@dataclass(frozen=True)
class Stream:
    name: str
    """The dataset as messages call it, with its split if it has several."""
    is_text: bool
    """Whether the files are plain text. Then each record is one line, in the column `text`."""
    rows: Any

    @classmethod
    def of_file(cls, file: Path, builder: str) -> "Stream":
        options = _file_options(file, builder)
        return cls._open(str(file), None, builder, data_files=glob.escape(str(file.absolute())), **options)

    @classmethod
    def of_folder(cls, folder: Path) -> "Stream":
        files = [file for file in visible_files(folder) if file.name != "README.md"]
        suffixes = {file.suffix.lower() for file in files}
        if ".md" in suffixes and suffixes.isdisjoint((*BUILDERS, *COMPRESSED)):  # datasets does not take it for text
            texts = [glob.escape(str(file.absolute())) for file in files if file.suffix.lower() in PLAIN_TEXT]
            return cls._open(str(folder), None, "text", data_files=texts, encoding="utf-8-sig")
        return cls._open(str(folder), None, str(folder.absolute()))

    @classmethod
    def of_hub(cls, match: re.Match[str]) -> "Stream":
        repo, subset, split, revision = match.group("repo", "subset", "split", "revision")
        return cls._open(match[0], split, repo, name=subset or None, revision=revision)

    @classmethod
    def _open(cls, source: str, split: str | None, path: str, **options: Any) -> "Stream":
        require_extra("datasets", f"Reading {source}")
        import datasets

        with _library(source):
            if Path(path).is_absolute() and any(Path(path, name).exists() for name in _SAVE_TO_DISK_FILES):
                saved = datasets.load_from_disk(path)
                splits, kind = saved if isinstance(saved, dict) else {"train": saved}, "arrow"
            else:
                builder = datasets.load_dataset_builder(path, **options)
                for files in builder.config.data_files.values():
                    if Path(files[0]).is_file():
                        refuse_lfs_pointer(Path(files[0]))
                splits, kind = builder.as_streaming_dataset(), builder.info.builder_name
            if kind in ("imagefolder", "audiofolder"):
                raise QConvertError(f"{source} holds images or audio, and no text. Give it with --samples.")
            split = split or ("train" if "train" in splits else next(iter(splits)))
            if split not in splits:
                raise QConvertError(f"{source} has no split '{split}'. Choose from: {', '.join(splits)}.")
            rows = splits[split]
            if kind == "json" and not rows.features:  # without them, values of mixed types stay encoded as JSON
                for table in islice(rows.with_format("arrow"), 1):
                    rows = rows.cast(datasets.Features.from_arrow_schema(table.schema))
            name = f"the {split} split of {source}" if len(splits) > 1 else source
            return cls(name, kind == "text", _without_media(rows))

    def __iter__(self) -> Iterator[Json]:
        rows = iter(self.rows)
        while True:
            with _library(self.name):
                batch = list(islice(rows, _ROWS_AT_ONCE))
            if not batch:
                return
            yield from ({column: _without_nulls(value) for column, value in row.items()} for row in batch)


def visible_files(folder: Path) -> list[Path]:
    """The files in a folder and its subfolders, in order, without hidden ones."""
    found = (path for path in folder.rglob("*") if not any(p.startswith(".") for p in path.relative_to(folder).parts))
    return sorted(filter(Path.is_file, found))


def refuse_lfs_pointer(file: Path) -> None:
    if is_lfs_pointer(file):
        raise QConvertError(f"{file} is a Git LFS pointer, not the data itself. Fetch it with `git lfs pull`.")


def _file_options(file: Path, builder: str) -> Json:
    """Windows saves UTF-16 as well as UTF-8, and spreadsheets separate columns with semicolons in many locales."""
    with file.open("rb") as opened:
        header = b"" if file.suffix.lower() in COMPRESSED else opened.readline(2**16)
    encoding = json.detect_encoding(header)
    if builder == "csv":
        separators = "\t" if ".tsv" in file.name.lower() else ",;\t"
        separator = max(separators, key=lambda character: header.count(character.encode()))
        return {"encoding": encoding, "sep": separator, "keep_default_na": False, "na_values": [""]}  # "NA" is text
    if builder == "json" and not encoding.startswith("utf-8"):
        return {"encoding": encoding}
    return {"encoding": "utf-8-sig"} if builder == "text" else {}


def _without_media(rows: Any) -> Any:
    """Decoding the images or audio beside the text would be slow, and need further packages."""
    from datasets import Audio, Image, Video

    features = {name: getattr(feature, "feature", feature) for name, feature in (rows.features or {}).items()}
    kept = [name for name, feature in features.items() if not isinstance(feature, Audio | Image | Video)]
    return rows.select_columns(kept) if len(kept) < len(features) else rows


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys of all the others, with null values."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


@contextmanager
def _library(source: str) -> Iterator[None]:
    """Silence `datasets`, and explain its errors. By default it reports every use to a server, even for local files."""
    from datasets import config, logging

    saved = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    except QConvertError:
        raise
    except Exception as error:  # datasets passes on the errors of Arrow, pandas, fsspec and the HTTP client
        if subsets := re.search(r"pick one among the available configs: (.*)", str(error)):
            raise QConvertError(f"{source} has the subsets {subsets[1]}. Pick one as OWNER/NAME:SUBSET.") from None
        raise QConvertError(f"{source} cannot be read as a dataset: {first_line(error)}") from error
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT = saved
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
