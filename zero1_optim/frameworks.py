"""Importing this lets a framework resume a state too large for a GPU: see `resume`."""

from . import resume

resume.install()
