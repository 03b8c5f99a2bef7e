"""Plans how column scales are folded into the preceding layer, for layouts that cannot store them.

Dividing a layer's columns by c changes nothing if its producer's outputs are multiplied by c. That holds for
a norm and the layers that read it, for v and o, and for up and down.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from qconvert.checkpoint.entry import TRANSPOSED, Fold
from qconvert.models.architectures import smoothing_of
from qconvert.models.roles import ModelInfo, view_for
from qconvert.models.smoothing import SmoothingGroup, smoothing_groups, transformer_blocks, unknown_tensor
from qconvert.planning.repacking import REPACK
from qconvert.planning.selection import SKIPPED, TensorChoice
from qconvert.targets import adapter


@dataclass
class SmoothingPlan:
    groups: list[SmoothingGroup] = field(default_factory=list)
    folds: dict[str, Fold] = field(default_factory=dict)
    lengths: dict[str, int] = field(default_factory=dict)
    """The length of each vector of scales, by name."""
    notes: list[str] = field(default_factory=list)


def plan_smoothing(
    model: ModelInfo, choices: Mapping[str, TensorChoice], is_folder: bool, side_files: Collection[str] = ()
) -> SmoothingPlan:
    """`side_files` are the other files of the model's folder, which are copied to the output."""
    if not any(choice.balance for choice in choices.values()):
        return SmoothingPlan()
    if not is_folder:  # a single file may be one shard, with a norm but not all of its consumers
        return SmoothingPlan(notes=["Columns were not balanced: scales are folded only in a model's whole folder."])
    model_type = str(model.config.get("model_type", "an unnamed architecture"))
    if (family := smoothing_of(model.config)) is None:
        return SmoothingPlan(
            notes=[f"Columns were not balanced: qconvert does not know how to fold scales into {model_type}."]
        )
    if lora := next(filter(_is_adapter_file, side_files), None):
        note = f"Columns were not balanced: folded scales would make the adapter in the source folder wrong ({lora})."
        return SmoothingPlan(notes=[f"{note} To balance them, merge the adapter into the model or move it away."])
    smoothing = SmoothingPlan()
    for block_name, block in transformer_blocks(model).items():
        if unknown := unknown_tensor(block, family):
            number = block_name.rpartition(".")[2]
            smoothing.notes.append(f"Layer {number} was not balanced: it has the unknown tensor {unknown}.")
            continue
        for group in smoothing_groups(block, family, model):
            width = group.length * group.repeats
            balanced = tuple(name for name in group.consumers if choices[name].balance)
            frozen = any(_must_not_change(choices[name]) for name in (group.producer.name, *group.consumers))
            if balanced and not frozen and all(_foldable_width(choices[n], model) == width for n in group.consumers):
                _add_folds(smoothing, group, model)
                smoothing.groups.append(replace(group, consumers=balanced))
    return smoothing


def _is_adapter_file(name: str) -> bool:
    file = PurePosixPath(name)
    return file.name == adapter.CONFIG or file.stem == PurePosixPath(adapter.WEIGHTS).stem


def _foldable_width(choice: TensorChoice, model: ModelInfo) -> int | None:
    """A consumer's number of inputs. None for a kept [..., in, out] tensor: only quantized ones record their view."""
    if choice.kept is None and choice.view == TRANSPOSED:
        return choice.tensor.shape[-2]
    return None if view_for(choice.tensor, model) == TRANSPOSED else choice.tensor.shape[-1]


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
