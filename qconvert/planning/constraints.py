"""What a layout's runtimes ask of a model as a whole. Free of torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from qconvert.errors import QConvertError
from qconvert.models.module_names import fused_into, module_of
from qconvert.schemes.presets import with_block
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import Target


def fused_sets(names: Iterable[str], target: Target) -> list[list[str]]:
    """The weights that the layout's runtimes join into one: q, k and v; gate and up; all experts of a layer."""
    sets = defaultdict(list)
    for name in names if target.fuses else ():
        layer, experts, _ = name.partition(".experts.")
        if joined := (layer if experts and name.endswith(".weight") else fused_into(name)):
            sets[joined].append(name)
    return [names for names in sets.values() if names[1:]]


def settle_group(target: Target, scheme: Scheme, explicit: bool, widths: Mapping[str, int]) -> tuple[Scheme, list[str]]:
    """Where a group must divide every width: a default size gives way, with a note, and an explicit one is refused."""
    size = scheme.block[1]
    fitting = [size for size in target.group_sizes if all(width % size == 0 for width in widths.values())]
    if not target.limits_group_size(scheme) or size in fitting:
        return scheme, []
    misfits = (f"{size} does not divide the {width} inputs of {name}" for name, width in widths.items() if width % size)
    why = next(misfits) if size in target.group_sizes else f"{target.name} runtimes do not take {size}"
    if explicit:
        raise QConvertError(
            f"--layout {target.name} cannot use this group size: {why}. These fit: {', '.join(map(str, fitting))}."
        )
    nearest = min(fitting, key=lambda other: abs(other - size))
    return with_block(scheme, str(nearest)), [f"The group size is {nearest}, because {why}."]


def check_alike(target: Target, qspecs: Mapping[str, QuantSpec | None]) -> None:
    """Refuse differences between tensors that the layout's config or its runtimes have no way to express."""
    first: dict[str, tuple[object, str]] = {}
    for name, qspec in qspecs.items():
        for what, value in target.model_wide(qspec.scheme).items() if qspec else ():
            if (seen := first.setdefault(what, (value, name)))[0] != value:
                raise QConvertError(
                    f"--layout {target.name} has one {what} for the whole model, and {seen[1]} and {name} differ in "
                    "it. Give all tensors the same, or use --layout native."
                )

    def fate(name: str) -> object:
        qspec = qspecs[name]
        return qspec and (qspec.scheme, qspec.activations)

    for names in fused_sets(qspecs, target):
        if other := next((name for name in names if fate(name) != fate(names[0])), None):
            together = ", ".join(map(module_of, names[:3])) + (" and the other experts" if names[3:] else "")
            raise QConvertError(
                f"{names[0]} and {other} would be stored differently, and {target.name} runtimes fuse them into one "
                f"layer. Give --skip or --set to all of {together}, or use --layout native."
            )
