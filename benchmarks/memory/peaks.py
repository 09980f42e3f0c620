"""The peak of a steady step on the simulated device, beside DDP, torch ZeRO and FSDP2.

python -m benchmarks.memory.peaks
"""

from functools import partial

from benchmarks.common.contenders import CONTENDERS
from benchmarks.common.local import Figures, print_table, run_job, wants_tiny
from benchmarks.common.simulated import ROWS, steady_step
from tests import simdevice

_BUCKET_MB = 0.5  # as small beside this model as 25 MiB are beside a large one
_COUNTS = {"peak": "peak", "to host": "bytes_to_host", "to device": "bytes_to_device"}


def _peak(name: str, model: str, offload: bool) -> Figures:
    step, model_bytes = steady_step(name, model, bucket_cap_mb=_BUCKET_MB, offload_state=offload)
    step()
    counts = simdevice.counts()
    return {label: counts[key] / model_bytes for label, key in _COUNTS.items()}


def main() -> None:
    model = "tiny" if wants_tiny(__doc__) else "8m"
    simdevice.build()

    def peak(ranks: int, name: str, offload: bool = False) -> Figures:
        return run_job(ranks, partial(_peak, name, model, offload), simulated=True)

    rows = {CONTENDERS[name].label: peak(4, name) for name in ROWS}
    rows["DDP taken over, offload"] = peak(4, "ours-takeover", offload=True)
    rows["one process, plain AdamW"] = peak(1, "plain")
    rows["one process, offload"] = peak(1, "ours", offload=True)
    title = f"Simulated, in model sizes: 4 ranks, {model} model, buckets of {_BUCKET_MB} MiB"
    print_table(title, "a step of", rows)


if __name__ == "__main__":
    main()
