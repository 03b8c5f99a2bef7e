"""Plans how column scales are folded into the preceding layer, for layouts that cannot store them.

Dividing a layer's columns by c changes nothing if its producer's outputs are multiplied by c. That holds for
a norm and the layers that read it, for v and o, and for up and down.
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
    """The length of each vector of scales, by name."""
    notes: list[str] = field(default_factory=list)


def plan_smoothing(model: ModelInfo, choices: Mapping[str, TensorChoice], is_folder: bool) -> SmoothingPlan:
    if not any(choice.balance for choice in choices.values()):
        return SmoothingPlan()
    if not is_folder:  # a single file may be one shard, with a norm but not all of its consumers
        return SmoothingPlan(notes=["Columns were not balanced: scales are folded only in a model's whole folder."])
    model_type = str(model.config.get("model_type", "an unnamed architecture"))
    if (family := architecture_of(model.config).smoothing) is None:
        return SmoothingPlan(
            notes=[f"Columns were not balanced: qconvert does not know how to fold scales into {model_type}."]
        )
    smoothing = SmoothingPlan()
    for number, block in transformer_blocks(model).items():
        if unknown := unknown_tensor(block, family):
            smoothing.notes.append(f"Layer {number} was not balanced: it has the unknown tensor {unknown}.")
            continue
        for group in smoothing_groups(block, family, model):
            width = group.length * group.repeats
            balanced = tuple(name for name in group.consumers if choices[name].balance)
            frozen = any(_must_not_change(choices[name]) for name in (group.producer.name, *group.consumers))
            if balanced and not frozen and all(model.tensors[name].shape[-1:] == (width,) for name in group.consumers):
                _add_folds(smoothing, group, model)
                smoothing.groups.append(replace(group, consumers=balanced))
    return smoothing


def _must_not_change(choice: TensorChoice) -> bool:
    return choice.kept == SKIPPED or choice.method == REPACK


def _add_folds(smoothing: SmoothingPlan, group: SmoothingGroup, model: ModelInfo) -> None:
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
