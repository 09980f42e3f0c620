"""The save that a process is writing on a thread, and whoever must wait for it.

There is at most one. Its failure is raised once: by the future itself, or else by the next call of
`finish_save`, or else at exit, where it makes the exit status 1.
"""

import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from .._registry import registry
from ..comm.thread_scheduling import batch_priority

_log = logging.getLogger("zero1_optim")


class BackgroundSave(Future[None]):
    def __init__(self, place: str, job: Callable[[], None]) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # peers count on it, so it cannot be cancelled
        self._place, self._pid, self._told = place, os.getpid(), False
        self._thread = threading.Thread(
            target=self._run, args=[job], name="zero1-save", daemon=False
        )
        with batch_priority():
            self._thread.start()
        # Unlike atexit, these run in a child of multiprocessing too, and not in a later fork. The
        # first precedes the team's, which closes the link, and the second follows all others.
        self._at_exit = [
            multiprocessing.util.Finalize(None, self._thread.join, exitpriority=20),
            multiprocessing.util.Finalize(None, self._exit_if_failed, exitpriority=-1000),
        ]
        registry.save = self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._told = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def finish(self) -> None:
        """Waits, and raises a failure that nobody has been told of."""
        error = super().exception() if self._pid == os.getpid() else None  # a fork has no thread
        registry.save = None
        for finalizer in self._at_exit:
            finalizer.cancel()
        if error is not None and not self._told:
            raise RuntimeError(
                f"the earlier background save to {self._place} failed: {error}"
            ) from error

    def _run(self, job: Callable[[], None]) -> None:
        try:
            job()
        except BaseException as error:
            _log.error("the background save to %s failed: %s", self._place, error)
            cause: BaseException | None = error
            while cause is not None:  # its frames would keep the copy of the state
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            self.set_exception(error)
        else:
            self.set_result(None)

    def _exit_if_failed(self) -> None:
        try:
            self.finish()
        except RuntimeError:
            try:
                traceback.print_exc()
                logging.shutdown()
                sys.stderr.flush()
                sys.stdout.flush()
            finally:
                os._exit(1)  # Python ignores what an exit handler raises


def finish_save() -> None:
    """Waits for the background save, if there is one, and raises its failure."""
    if registry.save is not None:
        registry.save.finish()


def after_save(action: Callable[[], None]) -> None:
    """Runs an action now, or when the background save ends. Safe to call from a finalizer."""
    if (save := registry.save) is None:
        action()
    else:
        save.add_done_callback(lambda _: action())
