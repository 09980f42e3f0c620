"""The save that a process is writing on a thread, and whoever must wait for it.

There is at most one. Its failure is reported once: by the future itself, by a warning when a later
save has made up for it, by the next call of `finish_save`, or else at exit, with status 1.
"""

import logging
import multiprocessing.util
import os
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future

from ..comm.thread_scheduling import batch_priority

_log = logging.getLogger("zero1_optim")


class BackgroundSave(Future[None]):
    def __init__(self, place: str, owner: object, job: Callable[[], None]) -> None:
        """``owner`` stands for the optimizer whose state is saved."""
        super().__init__()
        self._earlier, self._owner = wait_for_save(), weakref.ref(owner)
        self.set_running_or_notify_cancel()  # peers count on it, so it cannot be cancelled
        self._place, self._pid, self._told = place, os.getpid(), False
        self._thread = threading.Thread(
            target=self._run, args=[job], name="zero1-save", daemon=False
        )
        with batch_priority():
            self._thread.start()
        # Unlike atexit, these run in a child of multiprocessing too, and not in a later fork. The
        # first precedes the context's, which closes the link, and the second follows all others.
        self._at_exit = [
            multiprocessing.util.Finalize(None, self._thread.join, exitpriority=20),
            multiprocessing.util.Finalize(None, _exit_if_failed, exitpriority=-1000),
        ]
        global _latest
        _latest = self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._told = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def is_replaced_by(self, place: str, owner: object) -> bool:
        return place == self._place or owner is self._owner()

    def excuse(self, place: str) -> None:
        """Reports the failure without raising it, as a later checkpoint is complete."""
        warnings.warn(f"{self._tell()}. A later one to {place} has succeeded", stacklevel=2)

    def _tell(self) -> str:
        return f"the earlier background save to {self._place} failed: {self.exception()}"

    def _has_news(self) -> bool:
        """Waits, and says whether there is a failure that nobody has been told of."""
        # A fork has no thread.
        if self._pid == os.getpid() and super().exception() is not None and not self._told:
            return True
        for finalizer in self._at_exit:
            finalizer.cancel()
        return False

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


_latest: BackgroundSave | None = None  # until something has waited for it


def wait_for_save() -> list[BackgroundSave]:
    """Waits for the background save, if there is one. Returns all whose failure is unreported."""
    global _latest
    latest = _latest
    failed = [save for save in (*latest._earlier, latest) if save._has_news()] if latest else []
    _latest = failed[-1] if failed else None
    for position, save in enumerate(failed):
        save._earlier = failed[:position]
    return failed


def finish_save() -> None:
    """Waits for the background save, if there is one, and raises what is unreported."""
    if failed := wait_for_save():
        error = RuntimeError("; ".join(save._tell() for save in failed))
        wait_for_save()  # which now forgets them
        raise error from failed[-1].exception()


def _exit_if_failed() -> None:
    try:
        finish_save()
    except RuntimeError:
        try:
            traceback.print_exc()
            logging.shutdown()
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            os._exit(1)  # Python ignores what an exit handler raises


def after_save(action: Callable[[], None]) -> None:
    """Runs an action now, or when the background save ends. Safe to call from a finalizer."""
    if (save := _latest) is None:
        action()
    else:
        save.add_done_callback(lambda _: action())
