"""How an embedding model makes one vector of a text, which sentence-transformers stores beside the model."""

import json
from pathlib import Path
from typing import Any

from qconvert.models.gguf.settings import Settings, Unsupported

POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
"""sentence-transformers' modes, and llama.cpp's numbers for them."""

_OLD_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")


def pooling_type(folder: Path | None, config: Settings) -> int | None:
    """The value of the key `pooling_type`. A restored model has its mode in the config."""
    modes = config.get("pooling_mode")
    if folder is not None and (folder / "modules.json").is_file():
        modes = _read_modes(folder) or modes
    if modes is None:
        return None
    names = [str(mode) for mode in (modes if isinstance(modes, list) else [modes])]
    if len(names) != 1 or names[0] not in POOLING_TYPES:
        raise Unsupported(f"it pools by {' and '.join(names)}, and llama.cpp by one of {', '.join(POOLING_TYPES)}")
    return POOLING_TYPES[names[0]]


def _read_modes(folder: Path) -> Any:
    modules = _read_json(folder, "modules.json", list)
    paths = {str(m.get("type")).rpartition(".")[2]: str(m.get("path")) for m in modules if isinstance(m, dict)}
    if unknown := [kind for kind in paths if kind not in _KNOWN_MODULES]:
        raise Unsupported(f"modules.json has a {unknown[0]} module, without which the embeddings would be wrong")
    if "Pooling" not in paths:
        return None
    settings = _read_json(folder, f"{Path(paths['Pooling']).name}/config.json", dict)
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    return settings.get("pooling_mode") or [_OLD_NAMES.get(flag, flag) for flag in flags]


def _read_json(folder: Path, name: str, kind: type) -> Any:
    try:
        document = json.loads((folder / name).read_bytes())
    except (OSError, ValueError, RecursionError):
        document = None
    if not isinstance(document, kind):
        raise Unsupported(f"its sentence-transformers file {name} is missing or damaged")
    return document
