"""Estimating each tensor's output error under each scheme, for a calibrated budget."""

from qconvert.calibration.blockwise_model import MaterializedBlock
from qconvert.calibration.hessians import BlockInputs, collect_hessians
from qconvert.calibration.runner import SequentialRunner
from qconvert.convert.budget import Losses, estimate_losses
from qconvert.planning.jobs import TensorJob


def output_losses(runner: SequentialRunner, jobs: list[TensorJob]) -> list[Losses]:
    """Runs the unquantized model. A tensor that no input reaches falls back to its weight error."""
    losses: dict[str, Losses] = {}

    def visit(block: MaterializedBlock, batches: BlockInputs, pending: dict[str, TensorJob]) -> None:
        while pending and (found := collect_hessians(block, batches, pending, staged=False)):
            for name in list(found):
                losses[name] = estimate_losses(pending.pop(name), runner.device, found.pop(name))

    unreached = runner.for_each_block({job.entry.name: job for job in jobs}, visit, with_original=False)
    losses |= {job.entry.name: estimate_losses(job, runner.device) for job in unreached}
    return [losses[job.entry.name] for job in jobs]
