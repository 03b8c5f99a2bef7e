"""`--embeddings`, which quantizes the token embedding and the output head."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qconvert.checkpoint.entry import ManifestEntry
from qconvert.errors import QConvertError
from qconvert.formatting import format_bytes
from qconvert.models.roles import is_vocabulary_matrix, rule_for
from qconvert.planning.recipe import KEEP, Recipe
from qconvert.schemes.presets import PRESETS, parse_scheme
from qconvert.schemes.scheme import QuantSpec
from qconvert.targets.runtimes import Deployment

_NOTABLE_SHARE = 0.15
_SUGGESTED_SCHEMES = ("int8-row", "int8-sym", "int8", "int4")


def vocabulary_matrices(deployment: Deployment) -> list[str]:
    model = deployment.model
    return [name for name, tensor in model.tensors.items() if is_vocabulary_matrix(tensor, model)]


def selected_embeddings(deployment: Deployment, recipe: Recipe) -> list[str]:
    """The tensors that `--embeddings`, or the layout's default for it, asks to quantize."""
    if recipe.embeddings == KEEP or not (
        recipe.embeddings or recipe.mixes_embeddings or deployment.target.quantizes_embeddings
    ):
        return []
    if not (names := vocabulary_matrices(deployment)) and recipe.embeddings_scheme:
        raise QConvertError("--embeddings found no token embedding and no output head. --set picks tensors by name.")
    return names


class Saving(NamedTuple):
    scheme: str
    kept: int
    """The bytes of the unquantized embedding and head."""
    saved: int


def embeddings_saving(deployment: Deployment, recipe: Recipe, entries: Sequence[ManifestEntry]) -> Saving | None:
    """What `--embeddings` would save with a scheme that loses little, if it is not given and the runtimes allow it."""
    model, target = deployment.model, deployment.target
    kept = [
        entry
        for entry in entries
        if entry.role in ("embedding", "head")
        and entry.kept == rule_for(entry.source, model).kept
        and is_vocabulary_matrix(entry.source, model)
    ]
    if recipe.embeddings or target.quantizes_embeddings or not kept:
        return None
    in_use = next(entry.qspec.scheme for entry in entries if entry.qspec)
    candidates = {name: parse_scheme(target.aliases.get(name, name)) for name in _SUGGESTED_SCHEMES}
    if in_use.name.partition(":")[0] in PRESETS:  # some layouts allow no other scheme than that of the other layers
        candidates[in_use.name] = in_use
    for name, scheme in candidates.items():
        if target.check_scheme(scheme) or target.uniform_properties(scheme) != target.uniform_properties(in_use):
            continue
        saved = 0
        for entry in kept:
            qspec = QuantSpec(scheme, entry.layer_shape)
            if not deployment.check_tensor(ManifestEntry(entry.source, 0, entry.role, {}, qspec), scheme):
                saved += entry.source.nbytes - scheme.stored_bytes(qspec.shape)
        if saved > 0:
            return Saving(name, sum(entry.source.nbytes for entry in kept), saved)
    return None


def kept_embeddings_note(
    deployment: Deployment, recipe: Recipe, entries: Sequence[ManifestEntry], output_bytes: int
) -> Iterator[str]:
    if (found := embeddings_saving(deployment, recipe, entries)) and found.kept > _NOTABLE_SHARE * output_bytes:
        yield (
            f"The embedding and the head are not quantized, and take {found.kept / output_bytes:.0%} of the output. "
            f"--embeddings {found.scheme} would save {format_bytes(found.saved)}."
        )
