"""The list of cases. Those that say most come first, in case the time runs out."""

import importlib.util
from dataclasses import dataclass
from functools import partial

from benchmarks.gpu_check import frameworks, measure, training
from tests.engine import test_gpu
from tests.harness import free_port
from tests.hazards import SCENARIOS, Scenario


@dataclass(frozen=True)
class Case:
    scenario: Scenario
    seconds: float = 60  # at most
    packages: tuple[str, ...] = ()
    needs_cuda: bool = False
    grouped: bool = True  # whether its ranks get a process group
    measures: bool = False  # whether rank 0 returns figures for the report

    def obstacle(self, rehearse: bool) -> str | None:
        if missing := [name for name in self.packages if not importlib.util.find_spec(name)]:
            return f"needs {' and '.join(missing)}"
        return "calls CUDA itself" if rehearse and self.needs_cuda else None


def all_cases(rehearse: bool) -> dict[str, Case]:
    explicit = partial(Scenario, on_device=False)  # these bodies say where their tensors go
    model = measure.REHEARSED if rehearse else measure.MEASURED
    lightning, transformers = ("lightning",), ("transformers", "accelerate")
    return {
        "demo": Case(explicit(training.demo)),
        **{name: Case(scenario) for name, scenario in SCENARIOS.items()},
        "save-beside-a-copy": Case(Scenario(training.save_while_the_peer_copies_to_the_host)),
        "one-visible-gpu": Case(
            explicit(partial(training.one_visible_gpu, free_port())),
            needs_cuda=True,
            grouped=False,
        ),
        "overlap": Case(Scenario(training.overlap)),
        "offload": Case(Scenario(training.offload)),
        "checkpoint": Case(Scenario(training.checkpoint)),
        "trainer": Case(explicit(frameworks.trainer), 90, transformers),
        "lightning": Case(explicit(frameworks.lightning), 90, lightning),
        "one-rank": Case(explicit(partial(measure.measure, model), size=1), measures=True),
        "two-ranks": Case(explicit(partial(measure.measure, model)), measures=True),
        "forecast": Case(
            explicit(partial(measure.forecast, model), size=1), 150, grouped=False, measures=True
        ),
        "every-mode": Case(explicit(test_gpu.every_mode), needs_cuda=True),
        "two-streams": Case(explicit(test_gpu.on_two_streams), needs_cuda=True),
        "no-host-waits": Case(explicit(test_gpu.without_waiting_for_the_device), needs_cuda=True),
    }
