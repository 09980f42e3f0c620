"""Checks that a micro-batch which only accumulates stays on its rank."""

import sys

from tests.reference import bytes_sent


def _sent():
    return bytes_sent() if sys.platform == "linux" else 0


class LocalPass:
    """Make one before the forward pass, and call `gradients` after the backward pass."""

    def __init__(self, model):
        self.params, self.start = list(model.parameters()), _sent()

    def gradients(self):
        """Fails if the pass sent more than the last step's checks. A reduction sends half."""
        sent, model = _sent() - self.start, sum(p.nbytes for p in self.params)
        assert sent < model / 4, f"a local pass sent {sent} bytes, for a model of {model}"
        return [p.grad.clone() for p in self.params]
