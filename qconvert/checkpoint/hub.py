"""Models on the Hugging Face Hub."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from qconvert.checkpoint import folder
from qconvert.errors import QConvertError, first_line


def looks_like_id(text: str) -> bool:
    """Whether a path that does not exist could be `name` or `owner/name`, with or without `@revision`."""
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", text) is not None and not text.endswith(
        (folder.SUFFIX, ".json", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
    )


def fetch(text: str) -> Path:
    """Download what a conversion needs, and return the folder in the Hub's cache."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    repo, _, wanted = text.partition("@")
    revision = wanted or None
    missing = f"'{text}' is no file or folder here, and"
    try:
        info = hub.model_info(repo, revision=revision)
    except errors.GatedRepoError:
        raise _gated(repo) from None
    except errors.RevisionNotFoundError:
        raise QConvertError(f"{repo} has no revision '{revision}' on the Hub.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise QConvertError(f"{missing} no model on the Hub. If it is private, run `hf auth login`.") from None
    except Exception as error:  # offline, refused or down; the types belong to the HTTP client of the day
        for name in folder.USUAL_ENTRIES:
            if isinstance(cached := hub.try_to_load_from_cache(repo, name, revision=revision), str):
                return Path(cached).parent
        raise QConvertError(f"{missing} the Hub did not give it: {first_line(error)}") from None

    def download(name: str, at: str | None = info.sha) -> Path:
        try:
            return Path(hub.hf_hub_download(repo, name, revision=at))
        except errors.GatedRepoError:
            raise _gated(repo) from None
        except Exception as error:
            raise QConvertError(f"Could not download {name} of {repo}: {first_line(error)}") from error

    names = [sibling.rfilename for sibling in info.siblings or []]
    entry = folder.entry_file(names, repo)
    # Asking by the user's own revision records it in the cache, for later runs without a network.
    first = download(entry, revision)
    needed = set(folder.split_others(names, [entry])[0])
    if entry.endswith(folder.INDEX_SUFFIX):
        needed |= set(folder.weight_map(first).values())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(download, sorted(needed)))
    return first.parent


def _gated(repo: str) -> QConvertError:
    return QConvertError(f"{repo} is gated. Accept its terms on huggingface.co/{repo}, then run `hf auth login`.")
