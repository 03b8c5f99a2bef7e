"""What each scheme would cost each tensor in output error, for a budget."""

from qconvert.calibration.blockwise_model import Loan
from qconvert.calibration.forward_threads import Pair
from qconvert.calibration.hessians import gather
from qconvert.calibration.runner import Tour
from qconvert.convert.budget import Losses, losses_of
from qconvert.planning.plan import Job


def output_losses(tour: Tour, jobs: list[Job]) -> list[Losses]:
    """The model runs unrounded. A tensor that no input reaches goes by its weights."""
    losses: dict[str, Losses] = {}

    def visit(loan: Loan, pairs: list[Pair], pending: dict[str, Job]) -> None:
        while pending and (found := gather(loan, pairs, pending, staged=False)):
            for name, inputs in found.items():
                losses[name] = losses_of(pending.pop(name), tour.device, inputs)

    left = tour.walk({job.entry.name: job for job in jobs}, visit, beside_original=False)
    losses |= {job.entry.name: losses_of(job, tour.device) for job in left}
    return [losses[job.entry.name] for job in jobs]
