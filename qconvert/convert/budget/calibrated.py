"""Estimating each tensor's effect on the model's output under each scheme, from a few calibration batches."""

from dataclasses import replace

from qconvert.calibration.batches import Batches
from qconvert.calibration.blockwise_model import MaterializedBlock
from qconvert.calibration.dataset import spread
from qconvert.calibration.forward_threads import Call
from qconvert.calibration.gradients import Gradients, NoGradientsError
from qconvert.calibration.hessians import BlockInputs, collect_hessians
from qconvert.calibration.runner import SequentialRunner
from qconvert.convert.budget.losses import Measured, Scores, Trial, estimate_losses
from qconvert.methods.activation_stats import ActivationStats
from qconvert.planning.calibration_memory import calibration_memory
from qconvert.planning.jobs import TensorJob
from qconvert.planning.plan import Plan

_TEXT_BATCHES, _OTHER_BATCHES = 4, 16


def output_losses(trials: list[Trial], plan: Plan, runner: SequentialRunner) -> Scores:
    """Runs the unquantized model. A tensor that no input reaches is scored as it is without calibration."""
    batches, by_name, losses = runner.batches, {trial.job.entry.name: trial for trial in trials}, {}
    calls = spread(batches.calls, _TEXT_BATCHES if batches.is_text else _OTHER_BATCHES)
    calls = [_with_all_logits(call, batches) for call in calls]
    spare = plan.max_memory
    if spare is not None:
        spare -= calibration_memory(plan, runner.device.torch.type, batches.is_text).needed
    try:
        gradients, notes = runner.gradients(calls, spare), []
    except NoGradientsError as error:
        gradients = Gradients()
        notes = [f"The budget scored each layer by its own output error, and not by the model's: {error}."]

    def estimate(name: str, found: list[ActivationStats]) -> None:
        if inputs := max(found, key=lambda stats: stats.tokens, default=None):
            # The conversion will see all batches, and GPTQ's damping depends on their number of tokens.
            inputs = replace(inputs, tokens=inputs.tokens * len(batches.calls) // len(calls))
        measured = Measured(inputs, gradients.outputs.get(name), gradients.lookups.get(name))
        losses[name] = estimate_losses(by_name[name], measured, runner.device)

    def visit(block: MaterializedBlock, inputs: BlockInputs, pending: dict[str, TensorJob]) -> None:
        while pending and (found := collect_hessians(block, inputs, pending, staged=False)):
            for name in list(found):
                estimate(pending.pop(name).entry.name, found.pop(name))

    multiplied = {name: t.job for name, t in by_name.items() if t.is_head or t.job.entry.role != "embedding"}
    runner.for_each_block(multiplied, visit, with_original=False, calls=calls)
    for name in by_name.keys() - losses.keys():
        estimate(name, [])
    return Scores([losses[name] for name in by_name], measured=not notes, notes=notes)


def _with_all_logits(call: Call, batches: Batches) -> Call:
    return replace(
        call, keywords={key: value for key, value in call.keywords.items() if key not in batches.fewer_logits}
    )
