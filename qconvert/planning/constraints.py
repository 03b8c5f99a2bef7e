"""The constraints that a layout's runtimes put on the model as a whole."""

from collections.abc import Mapping

from qconvert.errors import QConvertError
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
        for setting, value in target.uniform_properties(qspec.scheme).items() if qspec else ():
            if (seen := first.setdefault(setting, (value, name)))[0] != value:
                raise QConvertError(
                    f"--layout {target.name} needs one {setting} for the whole model, but {seen[1]} and {name} "
                    f"differ. Use the same for all tensors{deployment.native_layout_hint()}."
                )
