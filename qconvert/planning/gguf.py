"""Chooses the type of each tensor in a GGUF file, from one of llama.cpp's named mixes and the recipe's overrides."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from qconvert.checkpoint.entry import placed_view
from qconvert.checkpoint.gguf import GgufContainer
from qconvert.checkpoint.placement import Placement
from qconvert.containers.gguf import GgufSpec
from qconvert.containers.safetensors import TensorSpec
from qconvert.errors import QConvertError, suggest
from qconvert.formatting import plural
from qconvert.layouts.quantized_tensor import QuantizedTensor
from qconvert.models.gguf.diffusion import is_block_matrix, is_layer_weight
from qconvert.models.gguf.mixes import MIXES, Mix, fallback, is_quantizable, tensor_types
from qconvert.models.roles import rule_for
from qconvert.planning.recipe import AUTO, KEEP, Recipe, TensorSettings
from qconvert.planning.repacking import REPACK, requantized_note
from qconvert.planning.selection import SKIPPED, NameIndex, TensorChoice, quantized_choice, require_calibration_used
from qconvert.schemes.gguf import FLOAT_TYPES, GGUF_TYPES, gguf_type
from qconvert.schemes.scheme import QuantSpec
from qconvert.targets.gguf import gguf_keys, is_for_comfyui
from qconvert.targets.runtimes import Deployment

_EMBEDDINGS = ("token_embd.weight", "output.weight")
_QUANTIZATION_VERSION = 2
_SOURCE_TYPE = ""
"""In place of a type: the source's own dtype."""


def mix_named(text: str) -> Mix:
    name = text.strip().upper()
    if (mix := MIXES.get("MXFP4_MOE" if name == "MXFP4" else name)) is None:
        raise QConvertError(
            f"--layout gguf cannot write '{text}'. {suggest(name, MIXES)} Choose from: {', '.join(MIXES)}."
        )
    return mix


def _type_named(text: str, option: str) -> str:
    if (name := text.strip().upper()) not in (known := (*GGUF_TYPES, *FLOAT_TYPES)):
        raise QConvertError(f"In GGUF, {option} takes the type of a tensor, not '{text}': {', '.join(known)}.")
    return name


def with_file_type(deployment: Deployment, recipe: Recipe) -> Deployment:
    """The deployment, with the mix named in the file's metadata."""
    mix, container = _mix(deployment, recipe), deployment.arrangement.container
    assert isinstance(container, GgufContainer)
    keys = container.keys | {"general.file_type": mix.file_type, "general.quantization_version": _QUANTIZATION_VERSION}
    return replace(deployment, arrangement=replace(deployment.arrangement, container=replace(container, keys=keys)))


def _mix(deployment: Deployment, recipe: Recipe) -> Mix:
    return mix_named(recipe.settings.scheme or deployment.target.default_scheme)


def choose_gguf(deployment: Deployment, recipe: Recipe, has_imatrix: bool) -> tuple[dict[str, TensorChoice], list[str]]:
    """A choice for each tensor, and notes for the user."""
    for settings in (recipe.settings, *(override.settings for override in recipe.overrides)):
        _require_supported(settings)
    selection = _Selection(deployment, recipe, has_imatrix)
    choices = {name: selection.choice(tensor) for name, tensor in deployment.model.tensors.items()}
    if recipe.calibration and not any(choice.qspec for choice in choices.values()):
        raise QConvertError(f"{_mix(deployment, recipe).name} quantizes nothing here, so it needs no calibration.")
    require_calibration_used(choices, recipe)
    return choices, list(selection.notes(choices))


def _require_supported(settings: TensorSettings) -> None:
    if settings.group_size:
        raise QConvertError("Each GGUF type has its own group size. Drop --group-size.")
    activations = settings.activations not in (None, "none")
    for flag, given in (("--hadamard", settings.hadamard), ("--rank", settings.rank), ("--activations", activations)):
        if given:
            raise QConvertError(f"--layout gguf does not support {flag}. Drop it.")


def _bits(type: str) -> int:
    return GgufSpec("", type or "F32", (256,)).nbytes


class _Selection:
    """Types belong to the file's tensors, each of which may hold several of the source's, or a part of one."""

    def __init__(self, deployment: Deployment, recipe: Recipe, has_imatrix: bool) -> None:
        self._deployment, self._recipe, self._placements = deployment, recipe, deployment.arrangement.placements
        self._shapes = {
            piece.name: piece.shape for placement in self._placements.values() for piece in placement.pieces
        }
        keys = gguf_keys(deployment.arrangement)
        self._is_quantizable = is_layer_weight if is_for_comfyui(keys) else is_quantizable
        takes_mix = is_block_matrix if is_for_comfyui(keys) else is_quantizable
        self._mix = _mix(deployment, recipe)
        self._types = tensor_types(self._mix, self._shapes, keys, has_imatrix)
        self._from_mix = {name for name, shape in self._shapes.items() if takes_mix(name, shape)}
        self._settings: dict[str, TensorSettings] = {}
        self._skipped: set[str] = set()
        self._pinned: set[str] = set()
        self._sources, self._stored = NameIndex(self._placements), NameIndex(self._shapes)
        self._substituted: Counter[tuple[str, str]] = Counter()
        self._apply_options()

    def _apply_options(self) -> None:
        recipe = self._recipe
        if recipe.embeddings and recipe.embeddings != AUTO:
            if not (found := [name for name in _EMBEDDINGS if name in self._shapes]):
                raise QConvertError("--embeddings found no token embedding. --set picks tensors by name.")
            self._set(
                found, _SOURCE_TYPE if recipe.embeddings == KEEP else _type_named(recipe.embeddings, "--embeddings")
            )
        for override in recipe.overrides:
            for glob in override.match:
                matched = [
                    name for name in self._matching(glob, "--set") if self._is_quantizable(name, self._shapes[name])
                ]
                if not matched:
                    raise QConvertError(f"--set '{glob}' matches only tensors that GGUF's runtimes need in F32.")
                for name in matched:
                    self._settings[name] = self._settings.get(name, TensorSettings()).overridden_by(override.settings)
                if override.settings.scheme:
                    self._set(matched, _type_named(override.settings.scheme, "--set"))
        for glob in recipe.skip:
            self._skipped.update(matched := self._matching(glob, "--skip"))
            self._set([name for name in matched if self._is_quantizable(name, self._shapes[name])], _SOURCE_TYPE)

    def _matching(self, glob: str, option: str) -> list[str]:
        """The file's tensors that a glob names, in the source's spelling or else in GGUF's."""
        sources = self._sources
        if not sources.find(glob) and (found := self._stored.find(glob)):
            return sorted(found)
        return sorted(
            {piece.name for name in sources.matching(glob, option) for piece in self._placements[name].pieces}
        )

    def _set(self, names: list[str], type: str) -> None:
        self._from_mix.difference_update(names)
        self._pinned.update(names)
        for name in names:
            self._types[name] = type and fallback(type, self._shapes[name][-1])
            if self._types[name] != type:
                self._substituted[type, self._types[name]] += 1

    def choice(self, tensor: TensorSpec) -> TensorChoice:
        placement, rule = self._placements[tensor.name], rule_for(tensor, self._deployment.model)
        stored = [piece.name for piece in placement.pieces]
        type = max((self._types[name] for name in stored), key=_bits)
        view = placed_view(placement, tensor.shape)
        if type not in GGUF_TYPES or view is None:
            own = tensor.dtype if tensor.dtype in FLOAT_TYPES else "F32" if tensor.dtype == "F64" else "BF16"
            dtype = type if type in FLOAT_TYPES else own
            reason = self._reason_to_keep(placement, type, rule.kept)
            return TensorChoice(tensor, rule.role, reason, placement=replace(placement, dtype=dtype))

        requested = next((self._settings[name] for name in stored if name in self._settings), None)
        settings = self._recipe.settings.overridden_by(requested or TensorSettings())
        pinned = not self._pinned.isdisjoint(stored)
        choice = TensorChoice(tensor, rule.role, None, view=view, pinned=pinned, placement=placement, settings=settings)
        held = repackable_type(tensor, choice)
        if held and (_bits(held) <= _bits(type) if requested is None else requested == TensorSettings(held)):
            return _repacked(choice, held)
        return quantized_choice(choice, settings, GGUF_TYPES[type], self._recipe, self._deployment)

    def _reason_to_keep(self, placement: Placement, type: str, by_default: str | None) -> str:
        piece = placement.pieces[0]
        if piece.name in self._skipped:
            return SKIPPED
        if type in GGUF_TYPES:
            return "GGUF does not store it row by row"
        if not self._is_quantizable(piece.name, piece.shape):
            return by_default or "needed in F32"
        return f"stored as {type}" if type else by_default or SKIPPED

    def notes(self, choices: Mapping[str, TensorChoice]) -> Iterator[str]:
        base = self._mix.base
        if base == "MXFP4" and base not in self._types.values():
            yield "MXFP4_MOE gives MXFP4 only to experts, and Q8_0 to the rest. Here no experts get it."
        repacked = (self._placements[name] for name, choice in choices.items() if choice.method == REPACK)
        from_mix = self._from_mix - {piece.name for placement in repacked for piece in placement.pieces}
        awkward = [name for name in sorted(from_mix) if fallback(base, self._shapes[name][-1]) != base]
        if awkward:
            width = self._shapes[awkward[0]][-1]
            yield (
                f"{plural(len(awkward), 'tensor')} cannot use {base}, whose blocks do not divide a width such as "
                f"{width}. They get a larger type, such as {fallback(base, width)}, as they do in llama-quantize."
            )
        for (wanted, used), count in self._substituted.items():
            yield f"{wanted} does not fit the width of {plural(count, 'tensor')}, so {used} is used."
        sources = (choice.tensor for choice in choices.values() if choice.qspec and choice.method != REPACK)
        if quantized := next((t for t in sources if isinstance(t, QuantizedTensor) and t.bits < 16), None):
            yield requantized_note(f"{quantized.name} is already {quantized.scheme_name}")


def gguf_choice_with(choice: TensorChoice, type: str, recipe: Recipe, deployment: Deployment) -> TensorChoice | None:
    """A quantized tensor's choice if an override gave it `type`. None if its width does not allow that."""
    if deployment.target.check_tensor(choice.entry(None), GGUF_TYPES[type]):
        return None
    if type == repackable_type(choice.tensor, choice):
        return _repacked(choice, type)
    return quantized_choice(choice, choice.settings, GGUF_TYPES[type], recipe, deployment)


def _repacked(choice: TensorChoice, type: str) -> TensorChoice:
    return replace(choice, qspec=QuantSpec(GGUF_TYPES[type], choice.shape), method=REPACK)


def repackable_type(tensor: TensorSpec, choice: TensorChoice) -> str | None:
    """The GGUF type that holds a quantized source's codes as they are, as for gpt-oss's MXFP4 experts."""
    if not isinstance(tensor, QuantizedTensor) or not tensor.qspec or tensor.view != choice.view:
        return None
    is_plain = tensor.qspec == QuantSpec(tensor.qspec.scheme, choice.shape)
    return (
        gguf_type(tensor.qspec.scheme) if is_plain and choice.placement and not choice.placement.column_order else None
    )
