"""One step: agree on the gradients, update the shard, and share it, a few buckets at a time."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence

import torch

from .. import _torch
from ..comm.gate import Meeting, Point, digest
from ..gradients.averager import Averager
from ..gradients.round import Reducer
from ..gradients.source import Source
from ..layout.parameters import Layout
from ..layout.plan import Bucket
from ..overlap import Overlap
from ..state.edits import Edits as StateEdits
from ..state.local_state import LocalState
from ..update.gather import Gather
from ..update.inner import InnerClass
from . import agreement, join
from .draws import own_draws
from .edits import Edits, is_audited

# Flags at the gate.
_UNAVERAGED = 1
_STATE_IN_USE = 2  # some rank's loop uses or holds optimizer.state
_STATE_EDITED = 4


@torch.no_grad()
def step_alone(local: LocalState) -> None:
    """Without peers, an updater is only needed for master weights, offload or DTensors."""
    layout, updater, edits = local.layout, local.updater, local.stage(may_doze=True)
    assert updater is not None
    gradients = Source(layout, None, sparse=True).take([p.grad for p in layout.params.locals])
    gather = Gather(layout, math.inf)
    with local.stepping(edits, local.view.awake):
        updater.begin(gradients, gather)
        waves = _waves(layout, layout.plan.order, gradients.stepping)
        for _ in updater.update_all(waves, gradients, gather):
            pass
        updater.end()
        gather.finish_all()
    _mark_written(layout, gradients.stepping, updater.inner_class)
    local.end_step(local.view.awake)


def _waves(layout: Layout, order: Sequence[int], stepping: list[bool]) -> Iterator[list[Bucket]]:
    """The buckets to update, in the order in which forward needs them, a few to each call."""
    buckets = (layout.plan.buckets[number] for number in reversed(order))
    needed = [bucket for bucket in buckets if any(stepping[span.param] for span in bucket.spans)]
    limit = layout.traits.update_wave_bytes(layout.bucket_bytes, layout.plan.world_size)
    return layout.waves(needed, limit)


def _mark_written(
    layout: Layout, stepping: list[bool], inner_class: InnerClass, arriving: bool = False
) -> None:
    """Makes a backward through the old weights raise, if it does after a plain step.

    Old GAN loops rely on the steps that autograd misses: fused ones, and writes to ``p.data``.
    """
    params, unseen = layout.params, inner_class.writes_unseen
    seen = [arriving or not (unseen or group.get("fused")) for group in params.groups]
    triples = zip(params.tensors, stepping, params.group_of)
    torch.autograd.graph.increment_version([p for p, on, group in triples if on and seen[group]])


class Stepper:
    """The steps of one optimizer that has peers."""

    def __init__(self, averager: Averager, local: LocalState, overlap: Overlap) -> None:
        self.steps = 0
        self._averager, self._local, self._overlap = averager, local, overlap
        self._warned: set[str] = set()

    def lay_out(self, reducer: Reducer) -> None:
        self._reducer, self._channel, self._layout = reducer, reducer.channel, reducer.store.layout
        self._edits = Edits(self._layout.params, self._channel)

    def step(self) -> None:
        with self._channel.monitor.uninterrupted(Point.STEP.value):
            edits = self._local.stage(may_doze=True)
            while (agreed := self._agree(edits)) is None:
                self._check_assigned()
                with self._channel.monitor.together(Point.STEP.value):
                    self._averager.finish_round()
            meeting, gradients = agreed
            self._check(meeting, gradients.stepping)
            if meeting.followers:
                written = self._edits.flagged(meeting.payload)
                join.lead(self._channel, self._local, gradients, edits, written)
            elif meeting.flags & _STATE_EDITED and (difference := self._local.difference(edits)):
                raise ValueError(difference)
            self._update(meeting, gradients, edits, self._overlap.enabled)

    def follow(self, meeting: Meeting) -> None:
        """The same phases on a rank that has run out of inputs, under Join."""
        if meeting.flags & _UNAVERAGED:
            return self._averager.finish_round()
        self._check(meeting, None)
        gradients, edits = join.follow(self._channel, self._local, self._source())
        self._update(meeting, gradients, edits, overlap=False)

    def _source(self) -> Source:
        sparse = self._layout.plan.partition == "tensors"
        return Source(self._layout, self._reducer.store, sparse)

    def _agree(self, edits: StateEdits | None) -> tuple[Meeting, Source] | None:
        """Meets the other ranks. Returns None if any has gradients that are not yet averaged."""
        params, channel = self._layout.params, self._channel
        grads = [param.grad for param in params.locals]
        flags = _UNAVERAGED * self._averager.unaveraged(grads)
        flags |= _STATE_IN_USE * self._local.view.awake | _STATE_EDITED * bool(
            edits and edits.entries
        )
        edited = b"" if "weights" in self._warned else self._edits.flags(is_audited(self.steps))
        mask = digest(bytes([grad is not None for grad in grads]))
        groups = digest([sorted(g.items()) for g in agreement.show_hyperparameters(params.groups)])
        gradients = self._source().take(grads)
        meeting = channel.gate.meet(Point.STEP, channel.number, flags, (mask, groups), edited)
        return None if meeting.flags & _UNAVERAGED else (meeting, gradients)

    def _check(self, meeting: Meeting, stepping: list[bool] | None) -> None:
        """Every rank takes the same branches here, as they follow from the meeting."""
        channel, params = self._channel, self._layout.params
        same_gradients, same_groups = meeting.agreed
        if not same_gradients:
            raise RuntimeError(agreement.gradient_difference(channel, params, stepping))
        if meeting.followers:  # whose rates and weights may lag
            return
        if not same_groups and "groups" not in self._warned:
            self._complain("groups", agreement.hyperparameter_difference(channel, params.groups))
        if meeting.payload:
            self._edits.compare(meeting.payload, wait=self.steps == 0)
        if is_audited(self.steps):
            self._edits.compare_gradients(wait=self.steps == 0)
        for topic, difference in self._edits.differences():
            self._complain(topic, difference)

    def _complain(self, topic: str, difference: str | None) -> None:
        """A difference from the start is a mistake; a later one should not end a long job."""
        if difference is not None:
            if self.steps == 0 and topic != "gradients":
                raise ValueError(difference)
            outcome = "Each piece now follows the rank that owns it"
            if len(self._channel.topology.groups) > 1:
                outcome += ", and the groups of shard_size drift apart, as DDP's replicas would"
            self._warn(topic, f"{difference}. {outcome}")

    def _check_assigned(self) -> None:
        """Before the step averages gradients that no synchronized backward pass has."""
        grads = [param.grad for param in self._layout.params.locals]
        if any(
            type(g) is torch.Tensor and not g.is_inference() and _torch.version(g) for g in grads
        ):
            self._warn(
                "assigned",
                "step() is averaging gradients that were assigned outside autograd, or made under "
                "no_sync() alone, and have been written in place since. If that was clipping or a "
                "check for infinities, it saw only this rank's gradients. Average them yourself "
                'before you clip, and pass grad_sync="external"',
            )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def _update(
        self, meeting: Meeting, gradients: Source, edits: StateEdits | None, overlap: bool
    ) -> None:
        layout, gate = self._layout, self._channel.gate
        gather = Gather(layout, math.inf if overlap else 2 * layout.bucket_bytes)
        with self._channel.monitor.together(Point.STEP.value), torch.no_grad():
            in_use = bool(meeting.flags & _STATE_IN_USE) or meeting.followers
            with self._draws(), self._local.stepping(edits, in_use), _torch.phase("update"):
                self._update_and_send(gradients, gather, overlap)
            _mark_written(layout, gradients.stepping, self._local.inner_class, overlap)
            self._edits.note_step()
            if overlap:
                self._overlap.leave_under_way(layout.params, gather)
            else:
                with _torch.phase("gather"):
                    gather.finish_all()
            self._local.end_step(in_use)
        self.steps += 1
        gate.steps = max(gate.steps, self.steps)
        self._averager.note_step()
        self._reducer.store.note_step()

    def _draws(self) -> contextlib.AbstractContextManager[None]:
        inner_class = self._local.inner_class
        if inner_class.base is not None:  # torch's classes draw nothing
            return contextlib.nullcontext()
        return own_draws(self._channel, self._layout.params.devices, self.steps, inner_class.draws)

    def _update_and_send(self, gradients: Source, gather: Gather, overlap: bool) -> None:
        """Each wave's all-gather runs while the next is updated."""
        layout, updater = self._layout, self._local.updater
        assert updater is not None
        updater.begin(gradients, gather)
        waves = _waves(layout, self._reducer.order, gradients.stepping)
        for wave in updater.update_all(waves, gradients, gather):
            # With overlap, a layer should not wait for the rest of its wave.
            alone = overlap or layout.traits.ordered
            for buckets in [[bucket] for bucket in wave] if alone else [wave]:
                gather.share(buckets, self._channel.on(layout.device(buckets[0])))
        updater.end()
