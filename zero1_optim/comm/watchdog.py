"""Ends a rank whose device waits for a peer that will never come.

NCCL's collectives do not fail when a peer is lost: they spin, and the host then blocks at its next
``item()``, where no wait of ours can raise. So a thread looks for peers that are gone or silent
whenever handshakes have paused for a while. It acts only if the device has stopped too.

An aborted collective leaves garbage in its tensors. A loop that knows of no failure might save
that, so its process is ended instead, as torch's own watchdog does by default.
"""

import concurrent.futures
import contextlib
import logging
import os
import sys
import threading
import time
import traceback
from collections import Counter
from typing import Any

import torch

from .. import _torch
from .link import Link, Worker
from .monitor import BYSTANDER_SECONDS, Monitor
from .rpc import Rpc

_BEAT_SECONDS = 1.0
_QUIET_BEATS = 2  # without a handshake, before the peers are asked
_STUCK_SECONDS = 10.0  # for which the device, or an abort, may stand still after a failure
_PROBES = 60  # one each beat. A process that goes on alone is then left in peace

_log = logging.getLogger("zero1_optim")


class Watchdog:
    def __init__(self, link: Link, rpc: Rpc, monitor: Monitor) -> None:
        self._link, self._rpc, self._monitor = link, rpc, monitor
        self._devices: set[torch.device] = set()
        self._backends: list[Any] = []
        self._unanswered: Counter[int] = Counter()  # beats, for each peer
        self._suspicion: str | None = None
        self._exit_by: float | None = None
        self._thread: threading.Thread | None = None
        rpc.handlers["echo"] = lambda sender: rpc.notify([sender], "echoed")
        rpc.handlers["echoed"] = self._on_echoed

    def watch(self, backend: Any, device: torch.device) -> None:
        self._devices.add(device)
        if not any(backend is known for known in self._backends):
            self._backends.append(backend)
        if self._thread is None:  # both start now, as Python 3.12 starts none during the exit
            self._stopped, self._prober = threading.Event(), Worker("probe")
            self._thread = threading.Thread(target=self._run, name="zero1-watchdog", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._stopped.set()
            thread.join(2)
            self._prober.stop()
            self._backends.clear()

    def abort_at_exit(self, backend: Any) -> None:
        """After a failure. If this does not return in time, the process is ended."""
        self._exit_by = time.monotonic() + _STUCK_SECONDS
        _torch.backends.abort(backend)
        self._synchronize()  # torch's destructors would wait for the user's collectives
        self.stop()

    def _run(self) -> None:
        monitor, stopped = self._monitor, self._stopped
        entered = quiet = probes = 0
        while not stopped.wait(_BEAT_SECONDS):
            if self._exit_by is not None and time.monotonic() > self._exit_by:
                self._end_process()
            quiet, entered = (quiet + 1) * (entered == monitor.entered), monitor.entered
            if not quiet:
                self._unanswered.clear()
                self._suspicion = None
            elif quiet >= _QUIET_BEATS and monitor.failure is None:
                self._ask_neighbours()
            probes = probes + 1 if monitor.failure or self._suspicion else 0
            if 0 < probes <= _PROBES and not self._device_moves() and not stopped.is_set():
                self._rescue()

    def _ask_neighbours(self) -> None:
        monitor, me = self._monitor, self._monitor.name([self._link.rank])
        self._unanswered.update(self._link.neighbours)
        unanswered = dict(self._unanswered)
        # Ever more seldom, as notices to a stopped rank pile up.
        lost = self._rpc.notify([p for p, n in unanswered.items() if n.bit_count() == 1], "echo")
        seconds = monitor.timeout_seconds
        silent = [p for p, n in unanswered.items() if (n - 1) * _BEAT_SECONDS >= seconds]
        if lost and self._suspicion is None:
            self._suspicion = monitor.explain_loss(lost[0], "a collective on its device")
        elif silent and self._suspicion is None:
            self._suspicion = (
                f"{monitor.name(silent)} has not answered for {seconds:g} s, and the device of "
                f"{me} waits in a collective. If a rank needs longer, pass a larger timeout= to "
                "ShardedOptimizer"
            )

    def _on_echoed(self, sender: int) -> None:
        self._unanswered.pop(sender, None)
        if not self._unanswered:
            self._suspicion = None

    def _synchronize(self) -> None:
        for device in list(self._devices):
            with contextlib.suppress(RuntimeError):  # a device that raises holds nobody up
                torch.get_device_module(device).synchronize(device)

    def _device_moves(self) -> bool:
        probe = self._prober.submit(self._synchronize)
        return bool(concurrent.futures.wait([probe], _STUCK_SECONDS).done)

    def _rescue(self) -> None:
        monitor = self._monitor
        if (problem := monitor.failure or self._suspicion) is None:  # the peer has answered
            return
        monitor.report(problem)
        if not (monitor.raised and self._abort_all() and self._device_moves()):
            self._end_process()

    def _abort_all(self) -> bool:
        """Ours and the user's, as ncclCommAbort waits for the kernels of every communicator.

        See https://github.com/NVIDIA/nccl/issues/1013. Each gets a thread: ncclGroupStart would
        not reach them, since ``ProcessGroupNCCL::abort`` runs on a new thread of its own.
        """
        backends = [*self._backends, *_torch.groups.backends_on({d.type for d in self._devices})]
        threads = [
            threading.Thread(target=_torch.backends.abort, args=[b], daemon=True) for b in backends
        ]
        deadline = time.monotonic() + _STUCK_SECONDS
        try:
            for thread in threads:
                thread.start()
        except RuntimeError:  # the interpreter is exiting
            return False
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in threads)

    def _end_process(self) -> None:
        try:
            handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
            if (error := handled[1] if isinstance(handled, tuple) else handled) is not None:
                traceback.print_exception(error)  # it may be the cause, and would never be shown
            _log.error(
                "%s. The device of %s is stuck in a collective, so its process ends; restart from "
                "a checkpoint",
                self._monitor.failure,
                self._monitor.name([self._link.rank]),
            )
            time.sleep(BYSTANDER_SECONDS)  # also for the notices to leave
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)
