"""Where column scales can be folded into the layer before, for layouts that have no place for them. Free of torch.

Dividing a layer's columns by c changes nothing if whatever feeds it is multiplied by c. That holds for
a norm and the layers that read it, for v and o, and for up and down, given the architecture below.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qconvert.checkpoint.entry import Fold
from qconvert.models.architectures import architecture_of
from qconvert.models.roles import ModelInfo
from qconvert.models.smoothing import SmoothingGroup, smoothing_groups, transformer_blocks, unknown_tensor
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import SKIPPED, TensorChoice


@dataclass
class SmoothingPlan:
    groups: list[SmoothingGroup] = field(default_factory=list)
    folds: dict[str, Fold] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    """Of each vector."""
    notes: list[str] = field(default_factory=list)


def plan_smoothing(model: ModelInfo, choices: Mapping[str, TensorChoice], whole: bool) -> SmoothingPlan:
    if not any(choice.balance for choice in choices.values()):
        return SmoothingPlan()
    if not whole:  # it may be one shard, which holds a norm but not all that read it
        return SmoothingPlan(notes=["Columns were not balanced: scales are folded only in a model's whole folder."])
    kind = str(model.config.get("model_type", "an unnamed architecture"))
    if (family := architecture_of(model.config).smoothing) is None:
        return SmoothingPlan(
            notes=[f"Columns were not balanced: qconvert does not know how to fold scales into {kind}."]
        )
    smoothing = SmoothingPlan()
    for number, block in transformer_blocks(model).items():
        if unknown := unknown_tensor(block, family):
            smoothing.notes.append(f"Layer {number} was not balanced: it has the unknown tensor {unknown}.")
            continue
        for group in smoothing_groups(block, family, model):
            width = group.length * group.repeats
            voters = tuple(name for name in group.consumers if choices[name].balance)
            untouchable = any(_untouchable(choices[name]) for name in (group.producer.name, *group.consumers))
            if (
                voters
                and not untouchable
                and all(model.tensors[name].shape[-1:] == (width,) for name in group.consumers)
            ):
                _add(smoothing, group, model)
                smoothing.groups.append(replace(group, consumers=voters))
    return smoothing


def _untouchable(choice: TensorChoice) -> bool:
    return choice.kept == SKIPPED or choice.method == REPACK


def _add(smoothing: SmoothingPlan, group: SmoothingGroup, model: ModelInfo) -> None:
    def fold(name: str) -> Fold:
        return smoothing.folds.get(name, Fold())

    producer, bias = group.producer, model.tensors.get(group.producer.name.removesuffix("weight") + "bias")
    smoothing.folds[producer.name] = replace(fold(producer.name), rows=group.rows_vector, offset=group.norm_offset or 0)
    if bias is not None:
        smoothing.folds[bias.name] = Fold(rows=group.rows_vector)
    for consumer in group.consumers:
        smoothing.folds[consumer] = replace(fold(consumer), columns=group.columns_vector)
    smoothing.lengths[group.rows_vector] = producer.shape[0]
    smoothing.lengths[group.columns_vector] = group.length * group.repeats
