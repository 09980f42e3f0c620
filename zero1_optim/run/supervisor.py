"""The parent of the user's command. It passes on signals and the status, and has the last word.

Only a process that outlives the job can say that nothing was sharded, and fail it for that. So the
command is a child of this one, which reads the workers' notes when it ends. That costs two small
processes: it runs as a script with the standard library alone, as a job may have one for each rank.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

_PASSED = {
    signal.Signals[f"SIG{name}"] for name in "HUP INT QUIT TERM USR1 USR2 ALRM ABRT XCPU".split()
}
_DELIVERY_SECONDS = 0.02  # for a signal to a whole group to reach all of its members


class _Witness:
    """A second child, which tells a signal to the process group from one to us alone.

    Ctrl-C and torchrun signal the group. The command has had such a signal already, and many take a
    second as an order to stop without saving. The witness also passes on SIGKILL, by outliving us.
    """

    def __init__(self, command: int, notes: Path) -> None:
        (questions, self._ask), (self._answers, answer) = os.pipe(), os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            os.close(self._ask)
            try:
                while question := os.read(questions, 1):
                    had = question[0] in signal.sigpending() and signal.sigwait(question)
                    os.write(answer, bytes([bool(had)]))
            finally:
                notes.unlink(missing_ok=True)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(command, signal.SIGKILL)
                os._exit(0)
        os.close(answer)

    def has_had(self, number: int) -> bool:
        time.sleep(_DELIVERY_SECONDS)
        os.write(self._ask, bytes([number]))
        return os.read(self._answers, 1) == b"\1"

    def dismiss(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)


def _run(words: list[str], notes: Path) -> int:
    """Returns the exit status, or minus the signal that ended it."""
    signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS discards one that has no handler
    awaited = {*_PASSED, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
    try:
        pid = os.posix_spawn(
            words[0], words, os.environ, setsigmask=mask, setsigdef=ignored_by_python
        )
    except OSError as error:
        _say(f"cannot start {words[0]}: {error.strerror}; check its x bit and its #! line")
        return 126
    witness = _Witness(pid, notes)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD and not witness.has_had(number):
            os.kill(pid, number)
    witness.dismiss()
    return os.waitstatus_to_exitcode(ended[1])


def read_notes(path: Path) -> list[tuple[str, str]]:
    """The kind and text of what the processes of the job have noted, each once."""
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(json.loads(line)) for line in dict.fromkeys(lines)]


def still_waiting(notes: list[tuple[str, str]]) -> list[str]:
    """The lines of optimizers that stepped plain, in a job that ended before they were decided."""
    decided = tuple(
        f"left {text} unsharded" if kind == "sharded" else text.partition(": ")[0]
        for kind, text in notes
        if kind in ("sharded", "unsharded")
    )
    return [text for kind, text in notes if kind == "waiting" and not text.startswith(decided)]


def why_no_line(notes: list[tuple[str, str]]) -> str:
    """For a job in which no optimizer was reported."""
    latest = dict(notes)
    if "other python" in latest:
        return (
            f"the command uses the Python in {latest['other python']}; install zero1_optim there, "
            "and start it from there"
        )
    return (
        "no process that it reached took an optimizer step. It reaches workers on this host that "
        "inherit the variable ZERO1_OPTIM_RUN; for others, put it after their launcher"
    )


def unmet_requirement(notes: list[tuple[str, str]]) -> str | None:
    latest = dict(notes)
    nothing = None if "sharded" in latest else "no optimizer was sharded"
    return latest.get("unsharded") or next(iter(still_waiting(notes)), nothing)


def _conclude(settings: dict[str, Any], notes: list[tuple[str, str]]) -> int:
    """After a command that has succeeded."""
    lines = still_waiting(notes)
    if not (lines or dict(notes).keys() & {"sharded", "unsharded"}):
        lines = [f"sharded nothing: {why_no_line(notes)}"]
    for line in lines if settings["speaks"] else ():
        _say(line)
    if (settings["require"] or "require" in dict(notes)) and (problem := unmet_requirement(notes)):
        _say(f"--require failed: {problem}")
        return 1
    return 0


def _say(text: str) -> None:
    print(f"zero1_optim: {text}", file=sys.stderr, flush=True)


def _main() -> NoReturn:
    settings = json.loads(os.environ["ZERO1_OPTIM_RUN"])
    notes = Path(settings["notes"])
    try:
        status = _run(sys.argv[1:], notes) or _conclude(settings, read_notes(notes))
    finally:
        notes.unlink(missing_ok=True)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the command's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    _main()
