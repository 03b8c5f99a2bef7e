"""What each scheme would cost each tensor in output error, for a budget."""

from qconvert.calibration.blockwise_model import MaterializedBlock
from qconvert.calibration.forward_threads import BatchPair
from qconvert.calibration.hessians import collect_hessians
from qconvert.calibration.runner import SequentialRunner
from qconvert.convert.budget import Losses, losses_of
from qconvert.planning.jobs import TensorJob


def output_losses(runner: SequentialRunner, jobs: list[TensorJob]) -> list[Losses]:
    """The model runs unrounded. A tensor that no input reaches goes by its weights."""
    losses: dict[str, Losses] = {}

    def visit(block: MaterializedBlock, pairs: list[BatchPair], pending: dict[str, TensorJob]) -> None:
        while pending and (found := collect_hessians(block, pairs, pending, staged=False)):
            for name, inputs in found.items():
                losses[name] = losses_of(pending.pop(name), runner.device, inputs)

    left = runner.walk({job.entry.name: job for job in jobs}, visit, beside_original=False)
    losses |= {job.entry.name: losses_of(job, runner.device) for job in left}
    return [losses[job.entry.name] for job in jobs]
