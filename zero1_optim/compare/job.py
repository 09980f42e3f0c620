"""Runs the user's command once, for so many steps, and leaves none of its processes behind.

A script has no common way to be told to stop, and many save a checkpoint when they are asked to.
So its ranks wait after the last step, and all its descendants are killed. They are found by polling
five times a second, so a daemon that leaves its parent and session sooner than that is missed.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from ..run import program
from ..run.supervisor import read_notes, why_no_line
from .recorder import SHARDED
from .records import Run, Step

_POLL_SECONDS = 0.2
_STRAGGLER_SECONDS = 60  # after one rank's last step, for ranks that take fewer
_LINES_SHOWN = 40


class JobFailed(Exception):
    pass


@dataclass
class Job:
    words: list[str]
    settings: dict[str, Any]
    steps: int

    def run(self, mode: str, label: str) -> Run:
        with tempfile.TemporaryDirectory(prefix="zero1_optim-") as name:
            folder = Path(name)
            (folder / "notes").touch()
            steps, status = self._execute(mode, label, folder)
            notes = read_notes(folder / "notes")
            if status or not steps:
                with (folder / "output").open(errors="replace") as output:
                    ending = "".join(deque(output, _LINES_SHOWN))
                problem = f"exit status {status}" if status else why_no_line(notes)
                raise JobFailed(f"{ending}\nThe {label} run failed: {problem}".lstrip())
        by_place = {(step.rank, step.optimizer, step.number): step for step in steps}
        if len(by_place) < len(steps):
            raise JobFailed("The command trains several jobs, or restarts one; compare one job")
        return Run(by_place, notes)

    def _environment(self, mode: str, folder: Path) -> dict[str, str]:
        recorder = {"mode": mode, "folder": str(folder), "steps": self.steps, "parent": os.getpid()}
        recorder["reduce_dtype"] = self.settings["flags"].get("reduce_dtype")
        require = self.settings["require"] and mode == SHARDED
        ours = {"compare": recorder, "notes": str(folder / "notes"), "require": require}
        return {"PYTHONHASHSEED": "0", **program.environment(self.settings | ours)}

    def _execute(self, mode: str, label: str, folder: Path) -> tuple[list[Step], int | None]:
        """The status is None if we have stopped it."""
        steps: dict[Path, Step] = {}
        with (folder / "output").open("wb") as output:
            try:
                process = psutil.Popen(
                    self.words,
                    env=self._environment(mode, folder),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise JobFailed(f"Cannot start {self.words[0]}: {error.strerror}") from error
        # torchrun gives each worker a session of its own, and a worker may outlive its parent.
        family, deadline = {process: None}, float("inf")
        try:
            pause = 0.5 if sys.stderr.isatty() else 10  # between lines of a log
            with tqdm(desc=label, total=self.steps, unit="step", mininterval=pause) as bar:
                while time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                    family.update(dict.fromkeys(_descendants(process)))
                    status = process.poll()
                    steps.update({p: Step.read(p) for p in folder.glob("*.step") if p not in steps})
                    bar.update(max((step.number for step in steps.values()), default=0) - bar.n)
                    if status is not None:
                        return list(steps.values()), status
                    if last := [step for step in steps.values() if step.number == self.steps]:
                        waiting = _STRAGGLER_SECONDS * (len(last) < last[0].ranks)
                        deadline = min(deadline, time.monotonic() + waiting)
            return list(steps.values()), None
        finally:
            _end(process, list(family))
            # torch deletes it at an orderly exit. The next run would find the old addresses there.
            for path in {step.store_file for step in steps.values() if step.store_file}:
                Path(path).unlink(missing_ok=True)


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def _end(leader: psutil.Popen, family: list[psutil.Process]) -> None:
    """With SIGKILL, as a script may answer other signals by writing a checkpoint."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGSTOP)  # so that no launcher starts more
    family = [*family, *(child for member in family for child in _descendants(member))]
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    leader.wait()
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    for member in family:  # the next run needs their memory and ports
        with contextlib.suppress(psutil.Error):
            while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
