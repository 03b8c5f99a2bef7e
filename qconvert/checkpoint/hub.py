"""Downloading models from the Hugging Face Hub."""

import errno
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from qconvert.checkpoint import folder, pipeline
from qconvert.checkpoint.hub_cache import RepoCache
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, GGUF_SUFFIX
from qconvert.errors import QConvertError, first_line
from qconvert.formatting import short_list

DOWNLOAD_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
"""The keywords of `from_pretrained` that control a download."""

_RETRIES = 3
_RATE_LIMITED, _SERVER_ERRORS = 429, (500, 502, 503, 504)
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja")
"""The files that come with a single weights file: its config, manifest and tokenizer."""
_GGUF_SHARD_SUFFIX = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


@dataclass(frozen=True)
class _Request:
    repo: str
    revision: str
    within: PurePosixPath
    """A folder or a weights file in the repository."""

    @property
    def is_file(self) -> bool:
        return folder.holds_tensors(self.within.name) or self.within.suffix == GGUF_SUFFIX


@dataclass(frozen=True)
class _Session:
    notes: list[str] = field(default_factory=list)
    fetched: dict[_Request, Path] = field(default_factory=dict)


_session = ContextVar[_Session | None]("hub_session", default=None)


@contextmanager
def session() -> Iterator[list[str]]:
    """Within it, each model is fetched once, and notes about the cache go in the list instead of being warnings.

    The outermost session gets all the notes.
    """
    new = _Session()
    token = _session.set(_session.get() or new)
    try:
        yield new.notes
    finally:
        _session.reset(token)


def _note(text: str) -> None:
    if current := _session.get():
        current.notes.append(text)
    else:
        warnings.warn(text.removeprefix("WARNING: "), stacklevel=1)


def looks_like_id(text: str) -> bool:
    """Whether a path that does not exist could be `name` or `owner/name`, with or without `@revision`."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", text) is not None and not text.endswith(
        (folder.SUFFIX, *folder.PICKLE_SUFFIXES, ".json", GGUF_SUFFIX)
    )


def looks_like_url(text: str) -> bool:
    return re.match(r"(?i)(https?|hf)://|(huggingface|hf)\.co/", text) is not None


def fetch(text: str, subfolder: PurePosixPath, options: Mapping[str, Any]) -> Path:
    """Download one copy of a model's weights, and its side files, and return their place in the Hub cache.

    `text` is an id or a URL. All the files come from one commit.
    """
    request, fetched = _parse(text, subfolder, options.get("revision")), (_session.get() or _Session()).fetched
    if request not in fetched:
        fetched[request] = _fetch(text, request, options)
    return fetched[request]


def _parse(text: str, subfolder: PurePosixPath, revision: str | None) -> _Request:
    from huggingface_hub import constants, errors, parse_hf_uri
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if not looks_like_url(text):
        repo, _, suffix = text.partition("@")
        try:
            validate_repo_id(repo)
        except errors.HFValidationError:
            raise _not_on_hub(text) from None
        return _Request(repo, revision or suffix or "main", subfolder)
    try:
        uri = parse_hf_uri(text, constants.ENDPOINT)
    except ValueError:
        uri = None
    if uri is None or uri.type != "model" or ".." in uri.path_in_repo.split("/"):
        raise QConvertError(
            f"'{text}' is not the URL of a model on the Hub, or of one of its folders or files. "
            "Give one such as https://huggingface.co/OWNER/NAME, or download the model and give its path."
        )
    within = PurePosixPath(uri.path_in_repo)
    if within.suffix in (*_COMPANION_SUFFIXES, ".md"):  # the page of a config, an index or a model card
        within = within.parent
    return _Request(uri.id, revision or uri.revision or "main", within / subfolder)


def _fetch(text: str, request: _Request, options: Mapping[str, Any]) -> Path:
    from huggingface_hub import constants, errors

    repo, cache = request.repo, RepoCache(request.repo, options.get("cache_dir"))
    earlier = cache.commit(request.revision)
    is_cached = not options.get("force_download") and cache.has_weights(earlier, request.within)
    not_cached = f"'{text}' is not a local file or folder, and is not in the Hub cache."
    if is_cached and (options.get("local_files_only") or constants.HF_HUB_OFFLINE):
        return _from_cache(request, cache, earlier)
    if options.get("local_files_only"):
        raise QConvertError(f"{not_cached} Drop local_files_only to download it.")
    try:
        commit, names = _list_files(request, options.get("token"), is_cached)
    except errors.GatedRepoError:
        raise _gated(repo) from None
    except errors.RevisionNotFoundError:
        raise QConvertError(f"{repo} has no revision '{request.revision}' on the Hub.") from None
    except errors.RepositoryNotFoundError:
        raise _not_on_hub(text) from None
    except Exception as error:  # a network error, whose type depends on huggingface_hub's HTTP client
        cause, advice = _failure(error)
        if not is_cached:
            problem = f"Could not download {repo}." if options.get("force_download") else not_cached
            raise QConvertError(f"{problem} {cause} {advice}") from None
        _note(f"{cause} The cached copy of {repo}@{request.revision} was used, which is commit {earlier}.")
        return _from_cache(request, cache, earlier)
    _download(request, commit, names, options)
    cache.record(request.revision, commit)  # only now, so that an unfinished update does not hide the earlier copy
    return cache.snapshot(commit) / request.within


def _list_files(request: _Request, token: str | bool | None, is_cached: bool) -> tuple[str, list[str]]:
    """The revision's commit, and its files. This is the request of `model_info`, which does not retry.

    With a cached copy to use instead, only a rate limit is waited for.
    """
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff  # type: ignore[attr-defined]

    response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/models/{request.repo}/revision/{quote(request.revision, safe='')}",
        headers=build_hf_headers(token=token),
        timeout=constants.HF_HUB_ETAG_TIMEOUT,
        max_retries=_RETRIES,
        retry_on_exceptions=(),
        retry_on_status_codes=(_RATE_LIMITED, *(() if is_cached else _SERVER_ERRORS)),
    )
    hf_raise_for_status(response)
    info = response.json()
    return info["sha"], [sibling["rfilename"] for sibling in info.get("siblings") or ()]


def _from_cache(request: _Request, cache: RepoCache, commit: str) -> Path:
    if not request.is_file and (missing := cache.missing_files(commit, request.within)):
        _note(
            f"WARNING: the cached copy of {request.repo} lacks {short_list(missing, 8)}, and so will any output made "
            "from it. Run the command again when the Hub can be reached."
        )
    return cache.snapshot(commit) / request.within


def _download(request: _Request, commit: str, listed: Collection[str], options: Mapping[str, Any]) -> None:
    from huggingface_hub import errors, hf_hub_download

    repo, directory = request.repo, request.within.parent if request.is_file else request.within

    @lru_cache(None)
    def download(name: str) -> Path:
        try:
            return Path(hf_hub_download(repo, str(directory / name), **{**options, "revision": commit}))
        except errors.GatedRepoError:
            raise _gated(repo) from None
        except Exception as error:
            cause, advice = _failure(error)
            raise QConvertError(f"Could not download {directory / name} of {repo}. {cause} {advice}") from error

    names = [str(path.relative_to(directory)) for path in map(PurePosixPath, listed) if directory in path.parents]
    if request.within.name and not (request.within.name in names if request.is_file else names):
        raise QConvertError(f"{repo}@{request.revision} has no folder or weights file '{request.within}'.")
    where = str(repo / directory)
    if request.is_file:
        needed = _needed_for_file(request.within.name, names)
    elif folder.PIPELINE_INDEX in names:
        models, needed, _ = pipeline.classify_files(names, pipeline.component_names(download(folder.PIPELINE_INDEX)))
        needed += [name for name in names if name == FOLDER_MANIFEST]
        for component, files in models.items():
            needed += _needed(files, f"{component}/", where, download)
    else:
        needed = _needed(names, "", where, download)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(download, sorted(set(needed))))


def _needed_for_file(file: str, names: Collection[str]) -> list[str]:
    """The file, the other shards if it is a split GGUF, and the small files beside it."""
    shards = [name for name in names if _GGUF_SHARD_SUFFIX.sub("", name) == _GGUF_SHARD_SUFFIX.sub("", file)]
    return shards + [name for name in names if "/" not in name and name.endswith(_COMPANION_SUFFIXES)]


def _needed(names: Collection[str], prefix: str, repo: str, download: Callable[[str], Path]) -> list[str]:
    """The files to download from one model's folder: one copy of its weights, its manifest and its side files."""
    try:
        entry = folder.entry_file(names, f"{repo}/{prefix}".rstrip("/"))
    except QConvertError as error:
        if not any(folder.holds_tensors(name) or name.endswith(GGUF_SUFFIX) for name in names):
            raise
        raise QConvertError(f"{error} Give its URL on the Hub, or fetch it first with `hf download`.") from None
    shards = set(folder.weight_map(download(prefix + entry)).values()) if folder.is_index(entry) else set()
    if absent := sorted(shards - set(names)):
        raise QConvertError(f"{prefix}{entry} of {repo} names shards that are missing: {', '.join(absent)}.")
    manifests = [name for name in names if name == FOLDER_MANIFEST]
    return [prefix + name for name in (entry, *shards, *manifests, *folder.split_others(names, [entry, *shards])[0])]


def _failure(error: Exception) -> tuple[str, str]:
    """The cause of a failed request, and advice."""
    from huggingface_hub import constants, errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        return _failure(error.__cause__)
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set.", "Unset it to download."
    if isinstance(status := getattr(getattr(error, "response", None), "status_code", None), int):
        advice = "Check the name, and your access with `hf auth whoami`." if status < 429 else "Try again later."
        return f"The Hub answered with HTTP {status}.", advice
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"The Hub cache cannot be written: {error.strerror}.", "Set HF_HOME to another folder."
    return f"The Hub cannot be reached ({first_line(error)}).", "Check the network."


def _not_on_hub(text: str) -> QConvertError:
    return QConvertError(
        f"'{text}' is not a local file or folder, and not a model on the Hub. If it is private, run `hf auth login`."
    )


def _gated(repo: str) -> QConvertError:
    return QConvertError(f"{repo} is gated. Accept its terms on huggingface.co/{repo}, then run `hf auth login`.")
