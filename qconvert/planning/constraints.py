"""The constraints that a layout's runtimes put on the model as a whole."""

from collections.abc import Iterator, Mapping

from qconvert.errors import QConvertError
from qconvert.models.module_names import module_of
from qconvert.schemes.presets import with_block
from qconvert.schemes.scheme import QuantSpec, Scheme
from qconvert.targets import Target
from qconvert.targets.runtimes import Deployment


def resolve_group_size(
    target: Target, scheme: Scheme, explicit: bool, widths: Mapping[str, int], ranks: int = 1
) -> tuple[Scheme, list[str]]:
    """The scheme with a group size that divides all `widths` (input dimensions), and notes for the user.

    An invalid default is replaced by the nearest valid size. An invalid `explicit` size is an error.
    """
    size = scheme.block[1]
    valid = [size for size in target.group_sizes if all(width % size == 0 for width in widths.values())]
    if not target.limits_group_size(scheme) or size in valid:
        return scheme, []
    indivisible = (
        f"{size} does not divide the {width} inputs of {name}{' on each rank' * (ranks > 1)}"
        for name, width in widths.items()
        if width % size
    )
    reason = next(indivisible) if size in target.group_sizes else f"{target.name} runtimes do not support {size}"
    if explicit:
        raise QConvertError(
            f"--layout {target.name} cannot use this group size: {reason}. Valid sizes: {', '.join(map(str, valid))}."
        )
    nearest = min(valid, key=lambda other: abs(other - size))
    return with_block(scheme, str(nearest)), [f"The group size is {nearest}, because {reason}."]


def check_uniform(deployment: Deployment, qspecs: Mapping[str, QuantSpec | None]) -> None:
    """Refuse differences between tensors that the layout's config or its runtimes have no way to express."""
    first: dict[str, tuple[object, str]] = {}
    target = deployment.target
    for name, qspec in qspecs.items():
        for setting, value in target.model_wide(qspec.scheme).items() if qspec else ():
            if (seen := first.setdefault(setting, (value, name)))[0] != value:
                raise QConvertError(
                    f"--layout {target.name} needs one {setting} for the whole model, but {seen[1]} and {name} "
                    f"differ. Use the same for all tensors{deployment.or_native()}."
                )
    for message, names in mixed_fused_sets(deployment, qspecs):
        modules = ", ".join(map(module_of, names[:3])) + (" and the other experts" if names[3:] else "")
        raise QConvertError(f"{message} Apply --skip or --set to all of {modules}{deployment.or_native()}.")


def mixed_fused_sets(deployment: Deployment, qspecs: Mapping[str, QuantSpec | None]) -> Iterator[tuple[str, list[str]]]:
    """A message and the members for each fused set whose members are not stored alike."""

    def storage(name: str) -> object:
        qspec = qspecs[name]
        return qspec and (qspec.scheme, qspec.activations)

    for names in deployment.stored_alike:
        if other := next((name for name in names if storage(name) != storage(names[0])), None):
            fuse = f"{deployment.target.name} runtimes fuse them into one layer"
            yield f"{names[0]} and {other} are stored differently, and {fuse}.", names
