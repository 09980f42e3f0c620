"""Puts zero1_optim's exchanges between hosts into the trace, by wrapping three of its methods.

Each counts as a handshake, and is a `Link._all_reduce` in a job on a `Worker`. The host
arrives when it submits the job, and leaves when `Monitor.wait` returns the job's result.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from benchmarks.dryrun.trace import Op, Trace
from zero1_optim.comm.link import Link, Worker
from zero1_optim.comm.monitor import Monitor

_SUBMITTED, _AWAITED = "job submitted", "job awaited: "


class Handshakes:
    """Wraps the methods for the rest of the process's life."""

    def __init__(self, mark: Callable[[str, int], None]) -> None:
        self.alone = False  # if set, every peer is taken to bring what this rank brings
        self._exchanges: dict[int, list[int]] = defaultdict(list)  # of each job
        submit, all_reduce, wait = Worker.submit, Link._all_reduce, Monitor.wait
        jobs, running = itertools.count(1), threading.local()
        turns: dict[int, Any] = defaultdict(itertools.count)  # messages pair up by tag and order

        def marked_submit(worker: Worker, function: Callable[..., Any], *args: Any) -> Any:
            def run(*args: Any) -> Any:
                running.job = job
                return function(*args)

            mark(_SUBMITTED, job := next(jobs))
            future = submit(worker, run, *args)
            future.job = job
            return future

        def noted_all_reduce(link: Link, tag: int, mine: Any, inbox: Any, op: Any) -> Any:
            self._exchanges[running.job].append(tag << 32 | next(turns[tag]))
            if self.alone:
                return functools.reduce(op, [mine] * link.size)
            return all_reduce(link, tag, mine, inbox, op)

        def marked_wait(monitor: Monitor, future: Any, awaited: str, give_up: Any = None) -> Any:
            # Giving up follows from the real clock, and so from the load on this computer.
            result = wait(monitor, future, awaited)
            mark(_AWAITED + awaited, getattr(future, "job", 0))
            return result

        Worker.submit, Link._all_reduce, Monitor.wait = marked_submit, noted_all_reduce, marked_wait

    def resolve(self, trace: Trace) -> Trace:
        """Replaces the marks of jobs with the handshakes that the jobs turned out to hold."""
        resolved: Trace = []
        for op in trace:
            kind, _, name, *_, job = op
            if kind != "mark" or not name.startswith((_SUBMITTED, _AWAITED)):
                resolved.append(op)
                continue
            entry = Op("arrive") if name == _SUBMITTED else Op("leave", 0, name[len(_AWAITED) :])
            resolved += (tuple(entry._replace(key=key)) for key in self._exchanges[job])
        return resolved
