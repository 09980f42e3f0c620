"""Runs a command line as a user would, and leaves none of its processes behind."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import zero1_optim
from tests.harness import LOOPBACK

DEMO = [sys.executable, "-m", "zero1_optim", "demo"]


class Program:
    """A context manager around a running command, whose output goes to a file in ``folder``."""

    def __init__(self, command, folder, **variables):
        folder.mkdir(exist_ok=True)
        self._log = folder / "output.log"
        package_parent = str(Path(zero1_optim.__file__).parents[1])
        defaults = {"GLOO_SOCKET_IFNAME": LOOPBACK, "PYTHONPATH": package_parent}
        with self._log.open("wb") as log:
            self._process = psutil.Popen(
                command,
                cwd=folder,
                env=os.environ | defaults | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process.poll() is None:
            # torchrun gives each worker a session of its own, so a process group would miss them.
            for process in [self._process, *self._process.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def wait(self, timeout=120):
        """Returns the exit status."""
        try:
            return self._process.wait(timeout)
        except psutil.TimeoutExpired:
            pytest.fail(f"still running after {timeout} s:\n{self.output}", pytrace=False)

    def wait_for(self, text, timeout=120):
        """Returns once the command has printed ``text``."""
        deadline = time.monotonic() + timeout
        while True:
            over = self._process.poll() is not None or time.monotonic() > deadline
            if text in self.output:
                return
            if over:
                pytest.fail(f"{text!r} was not printed:\n{self.output}", pytrace=False)
            time.sleep(0.05)
