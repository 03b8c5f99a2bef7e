"""Downloading models from the Hugging Face Hub."""

import errno
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from qconvert.checkpoint import folder, pipeline
from qconvert.checkpoint.manifest import FOLDER_MANIFEST
from qconvert.errors import QConvertError, first_line

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
"""The keywords of `from_pretrained` that control a download."""


def looks_like_id(text: str) -> bool:
    """Whether a path that does not exist could be `name` or `owner/name`, with or without `@revision`."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", text) is not None and not text.endswith(
        (folder.SUFFIX, *folder.PICKLE_SUFFIXES, ".json", ".gguf")
    )


def fetch(text: str, subfolder: PurePosixPath, options: Mapping[str, Any]) -> Path:
    """Download one copy of a model's weights, and its side files, and return their folder in the Hub cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repo, _, suffix = text.partition("@")
    options = {"revision": suffix or None, **options}
    revision = options["revision"]
    missing = f"'{text}' is not a local file or folder, and"
    if options.get("local_files_only"):
        if cached := _cached(repo, subfolder, options):
            return cached
        raise QConvertError(f"{missing} is not in the Hub cache. Drop local_files_only to download it.")
    try:
        info = hub.model_info(repo, revision=revision, token=options.get("token"))
    except errors.GatedRepoError:
        raise _gated(repo) from None
    except errors.RevisionNotFoundError:
        raise QConvertError(f"{repo} has no revision '{revision}' on the Hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise QConvertError(f"{missing} not a model on the Hub. If it is private, run `hf auth login`.") from None
    except Exception as error:  # a network error, whose type depends on huggingface_hub's HTTP client
        if options.get("force_download"):
            raise QConvertError(f"Could not download {repo}. {_failure(error)}") from None
        if cached := _cached(repo, subfolder, options):
            return cached
        raise QConvertError(f"{missing} is not in the Hub cache. {_failure(error)}") from None

    def download(name: str, at: str | None = info.sha) -> Path:
        try:
            return Path(hub.hf_hub_download(repo, str(subfolder / name), **{**options, "revision": at}))
        except errors.GatedRepoError:
            raise _gated(repo) from None
        except Exception as error:
            raise QConvertError(f"Could not download {subfolder / name} of {repo}. {_failure(error)}") from error

    paths = (PurePosixPath(sibling.rfilename) for sibling in info.siblings or [])
    names = [str(path.relative_to(subfolder)) for path in paths if subfolder in path.parents]
    where, is_pipeline = str(repo / subfolder), folder.PIPELINE_INDEX in names
    # Asking by the user's revision, not by its commit hash, records that revision in the cache for offline runs.
    first = folder.PIPELINE_INDEX if is_pipeline else _entry_file(names, where)
    opened = download(first, revision)
    if is_pipeline:
        models, needed, _ = pipeline.classify_files(names, pipeline.component_names(opened))
        needed += [name for name in names if name == FOLDER_MANIFEST]
        for component, files in models.items():
            needed += _needed(files, f"{component}/", where, download)
    else:
        needed = _needed(names, "", where, lambda _: opened)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(download, sorted(set(needed) - {first})))
    return download(first).parent  # in the same commit as the others, even if the branch has just moved


def _entry_file(names: Collection[str], where: str) -> str:
    try:
        return folder.entry_file(names, where)
    except QConvertError as error:
        if not any(map(folder.holds_tensors, names)):
            raise
        raise QConvertError(f"{error} Fetch it first, with `hf download`.") from None


def _needed(names: Collection[str], prefix: str, repo: str, download: Callable[[str], Path]) -> list[str]:
    """The files to download from one model's folder: one copy of its weights, its manifest and its side files."""
    entry = _entry_file(names, f"{repo}/{prefix}".rstrip("/"))
    shards = set(folder.weight_map(download(prefix + entry)).values()) if folder.is_index(entry) else set()
    if absent := sorted(shards - set(names)):
        raise QConvertError(f"{prefix}{entry} of {repo} names shards that are missing: {', '.join(absent)}.")
    manifests = [name for name in names if name == FOLDER_MANIFEST]
    return [prefix + name for name in (entry, *shards, *manifests, *folder.split_others(names, [entry, *shards])[0])]


def _cached(repo: str, subfolder: PurePosixPath, options: Mapping[str, Any]) -> Path | None:
    """The folder of an earlier download, if it has weights."""
    import huggingface_hub as hub

    for name in (
        folder.PIPELINE_INDEX,
        *folder.STANDARD_WEIGHT_FILES,
        *folder.STANDARD_PICKLE_FILES,
        "config.json",
        "README.md",
    ):
        file = hub.try_to_load_from_cache(repo, str(subfolder / name), options.get("cache_dir"), options["revision"])
        if isinstance(file, str):
            snapshot = Path(file).parent
            return snapshot if any(map(folder.holds_tensors, folder.list_files(snapshot))) else None
    return None


def _failure(error: Exception) -> str:
    import huggingface_hub as hub

    if hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set: unset it to download."
    if isinstance(status := getattr(getattr(error, "response", None), "status_code", None), int):
        advice = "Check the name, and your access with `hf auth whoami`." if status < 429 else "Try again later."
        return f"The Hub answered with HTTP {status}. {advice}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"The Hub cache cannot be written: {error.strerror}. Set HF_HOME to another folder."
    return f"The Hub cannot be reached ({first_line(error)}). Check the network."


def _gated(repo: str) -> QConvertError:
    return QConvertError(f"{repo} is gated. Accept its terms on huggingface.co/{repo}, then run `hf auth login`.")
