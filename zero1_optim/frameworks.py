"""Importing this lets Trainer, Accelerate and Lightning resume a state too large for a GPU."""

from . import resume

resume.install()
