"""The updater for any other class. It is called once a step, as it may count its calls."""

from ..gradients.source import Source
from ..layout.parameters import hyperparameters
from .gather import Gather
from .slots import own_ranges
from .updater import Updater, extras


class WholeShard(Updater):
    copies_gradients = True  # the class may keep one, and the next backward overwrites the shard

    def _prepare(self) -> None:
        """A constructor may copy the weights."""
        for slot, data in zip(self._slots, own_ranges(self._slots, Gather(self._layout, 0))):
            slot.tensor.data = data.to(slot.tensor.dtype)

    def begin(self, source: Source, gather: Gather) -> None:
        """Lets the class keep values in its groups, and in ``state`` beside the parameters'."""
        super().begin(source, gather)
        stepping = source.stepping
        self.inner.state.update(extras(self._state))
        active = [slot for slot in self._slots if stepping[slot.piece.param]]
        idle = [slot for slot in self._slots if not stepping[slot.piece.param]]
        self._run(active, idle, source, gather)
        self._state.update(extras(self.inner.state))
        for outer, inner in zip(self._params.groups, self.inner.param_groups):
            outer.update(hyperparameters(inner))

    def _forget_lent(self) -> None:
        kept = extras(self.inner.state)
        self.inner.state.clear()
        self.inner.state.update(kept)
