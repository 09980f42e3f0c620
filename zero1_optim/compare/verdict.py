"""What the difference between the two runs means.

Training amplifies rounding, by a factor that no fixed tolerance knows. So a difference that is not
plainly small is held against two more plain runs: one as it is, and one with other rounding.
"""

from typing import NamedTuple

from .gaps import Gaps, measure
from .job import Job
from .recorder import NUDGED, PLAIN
from .records import Run

AGREE, DIFFER, UNDECIDED = 0, 1, 3  # exit statuses; argparse has 2
_MOST_NOISE = 0.1  # beyond which a real difference could hide in it


class Verdict(NamedTuple):
    name: str
    status: int
    text: str


def judge(job: Job, plain: Run, gaps: Gaps) -> Verdict:
    if not all(step.weights.isfinite().all() for step in plain.steps.values()):
        text = "Cannot tell: the weights are not finite even in the plain run. Mend that first."
        return Verdict("diverged", UNDECIDED, text)
    if gaps.largest == 0:
        return Verdict("identical", AGREE, "The runs agree: all that was compared is equal.")
    if gaps.parts_at() is None:
        return Verdict("rounding", AGREE, "The runs agree, up to rounding.")

    noise = measure(plain, job.run(PLAIN, "repeated plain"))
    if (step := noise.parts_at()) is None:
        noise = measure(plain, job.run(NUDGED, "differently rounded plain"))
    if (real := gaps.parts_at(noise)) is not None and (step is None or real < step):
        text = f"The runs differ from step {real} on, by more than rounding explains."
        return Verdict("different", DIFFER, text)
    if step is not None:
        return Verdict("unrepeatable", UNDECIDED, _unrepeatable(noise, step))
    grown = f"this job amplifies a change in the gradients' last bit to {noise.largest:.1e}"
    if gaps.largest > _MOST_NOISE:
        return Verdict("sensitive", UNDECIDED, f"Cannot tell: {grown}. Compare fewer steps.")
    return Verdict("rounding", AGREE, f"The runs agree, up to rounding: {grown}.")


def _unrepeatable(noise: Gaps, step: int) -> str:
    opening = "Cannot tell: the script does not repeat itself. Two plain runs"
    if not noise.same_start:
        return (
            f"{opening} start from different weights. Seed what makes them, and see that it does "
            "not resume from what an earlier run wrote."
        )
    return (
        f"{opening} part at step {step}, and by up to {noise.largest:.1e}. Seed all of its "
        "generators, call torch.use_deterministic_algorithms(True), or compare fewer steps."
    )
