"""Converting a model several times for `--max-kl`, and publishing the smallest result that is within the limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qconvert import _os
from qconvert.checkpoint.destination import Destination
from qconvert.checkpoint.manifest import FOLDER_MANIFEST, manifest_beside
from qconvert.checkpoint.staging import SINGLE_FILE, Staging
from qconvert.containers.files import checksum, json_bytes
from qconvert.convert.budget.max_kl import search, smallest_passing
from qconvert.errors import QualityError
from qconvert.formatting import format_bytes
from qconvert.planning.plan import Plan
from qconvert.reports.quality import expected_loss_warning, large_kl_warning
from qconvert.reports.report import Divergence, QuantizeReport

if TYPE_CHECKING:
    from torch import Tensor

    from qconvert.convert.budget.allocation import Mix
    from qconvert.convert.budget.fitting import Mixer
    from qconvert.execution.device import Device

Meter = tuple[Callable[[Path], Divergence], str]
"""A function that compares an output with the original, and a description of the text that it uses."""


class HeldOutText(Protocol):
    def measuring(self, seen: Sequence[Tensor], device: Device) -> AbstractContextManager[Meter]: ...


def convert_within_kl(
    mixer: Mixer, convert: Callable[[Plan, Destination], QuantizeReport], meter: Meter, staging: Staging
) -> QuantizeReport:
    """Leave the result in `staging`. Each conversion is an output of its own in there, and so can be resumed.

    The journal has the KL of each, so a resumed run repeats a finished conversion only if that is the one to publish.
    """
    max_kl, (measure, text) = float(mixer.plan.recipe.max_kl or 0), meter
    suffix = "" if mixer.plan.is_folder else mixer.plan.deployment.arrangement.container.suffix
    found = {line["mix"]: Divergence(**line["divergence"]) for line in staging.journal.earlier if "mix" in line}
    held: dict[str, tuple[int, QuantizeReport]] = {}  # the smallest output so far that is within the limit

    def key_of(mix: Mix) -> str:
        return checksum(json_bytes(mix.schemes))

    def path_of(key: str) -> Path:
        return staging.path(Path(key, f"model{suffix}"))

    def converted(mix: Mix) -> QuantizeReport:
        try:
            return convert(mixer.plan_with(mix.schemes), Destination(path_of(key_of(mix)), not suffix))
        except BaseException as error:
            vars(error).pop("__notes__", None)  # they name this conversion's staging folder, not the output's
            raise

    def discard(key: str) -> None:
        _os.remove_folder(staging.path(Path(key)))

    def kl_of(mix: Mix) -> float:
        if (key := key_of(mix)) not in found:
            report = converted(mix)
            found[key] = measure(path_of(key))
            staging.journal.append({"mix": key, "divergence": vars(found[key])})
            if found[key].kl <= max_kl and all(mix.nbytes < nbytes for nbytes, _ in held.values()):
                for other in held:
                    discard(other)
                held.clear()
                held[key] = mix.nbytes, report
            else:
                discard(key)
        return math.inf if math.isnan(found[key].kl) else found[key].kl

    staging.resumable = True
    attempts = search(mixer.options, max_kl, kl_of)
    if not (best := smallest_passing(attempts, max_kl)):
        closest = min(attempts, key=lambda tried: tried.kl)
        size = format_bytes(mixer.plan_with(closest.mix.schemes).weights_bytes)
        raise QualityError(
            f"--max-kl {max_kl:g} cannot be met, so nothing was written. The most accurate mix of schemes has a KL "
            f"divergence of {closest.kl:.3g} on {text}, and takes {size}. Raise the limit, or --skip some tensors."
        )
    report = held[key][1] if (key := key_of(best.mix)) in held else converted(best.mix)
    _move_to_top(path_of(key), key, staging)
    tries = ", ".join(f"{tried.kl:.3g}" for tried in attempts)
    note = f"The KL divergence was measured on {text}. The conversions that were tried gave {tries}."
    guessed = expected_loss_warning(report.tensors)  # the measurement replaces it
    notes = [*(other for other in report.notes if other not in guessed), *mixer.notes, note]
    return replace(report, divergence=found[key], notes=[*notes, *large_kl_warning(best.kl)])


def _move_to_top(output: Path, key: str, staging: Staging) -> None:
    """Make a finished output all that `staging` holds. `key` names the folder that it is in."""
    top = staging.path(Path())
    for stale in [path for path in top.iterdir() if path.name != key]:  # of an interrupted run
        _os.remove_folder(stale) if stale.is_dir() else stale.unlink()
    moves = {output: SINGLE_FILE, manifest_beside(output): Path(FOLDER_MANIFEST)}
    if output.is_dir():
        moves = {path: Path(path.name) for path in output.iterdir()}
    for path, name in moves.items():
        if path.exists():
            (_os.rename_folder if path.is_dir() else _os.replace_file)(path, top / name)
    _os.remove_folder(top / key)
