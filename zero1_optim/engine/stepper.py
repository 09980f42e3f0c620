"""One sharded step, in four phases.

1. *Stage*: each rank finds what the loop has done to ``optimizer.state``.
2. *Agree*: one handshake compares the ranks' gradients, rates and weights.
3. *Update*: the class runs on the shard, a wave of buckets at a time, and each wave's all-gather
   starts while the next is updated.
4. *Gather*: wait for the weights, or leave them to arrive during the next forward pass.

Nothing is changed before the third, so ranks that turn out to differ can go on unsharded.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from .. import _torch, ddp
from ..comm.all_gather import Gather
from ..comm.control import Handshake, Operation
from ..gradients import backward, scratch
from ..gradients.averager import Averager, Unaveraged
from ..gradients.leftovers import Leftovers
from ..gradients.stand_in import all_unfetched
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import Layout
from ..layout.plan import Bucket
from ..state.edits import Edits
from ..state.local_state import LocalState
from ..update.inner.inner_class import InnerClass
from ..update.overlap.overlap import Overlap
from . import agreement, uneven_inputs
from .replicas import Agreed, ReplicaCheck
from .rng import own_rng

# Flags in the handshake, beside those of `Unaveraged`.
_STATE_IN_USE = 4  # some rank's loop uses or holds optimizer.state
_STATE_EDITED = 8
_IN_BACKWARD = 16
_TOO_LATE = 32  # that pass has sent gradients away
_WHOLE = 64  # some rank has a whole gradient
_SHARED = 128  # between parameters, and the class may write to it


@torch.no_grad()
def step_alone(local: LocalState) -> None:
    """Without peers, an updater is only needed for master weights, offload or DTensors."""
    layout, updater, edits = local.layout, local.updater, local.stage(may_deactivate=True)
    assert updater is not None
    gradients = StepGradients(layout, None).take([p.grad for p in layout.params.locals])
    leftovers = Leftovers(layout, gradients, None) if _may_write_gradients(local) else None
    gather = Gather(layout, math.inf)
    with local.stepping(edits, local.view.active):
        updater.begin(gradients, gather)
        waves = _waves(layout, layout.plan.order, gradients.stepping)
        for _ in updater.update_all(waves, gradients, gather):
            pass
        updater.end()
        gather.finish_all()
    if leftovers is not None:
        leftovers.finish_alone()
    _mark_written(layout, gradients.stepping, updater.inner_class)
    local.end_step(local.view.active)


def _may_write_gradients(local: LocalState) -> bool:
    base = local.inner_class.base
    return base is None or (base is torch.optim.SGD and scratch.is_used_by_sgd(local.layout.params))


def _waves(layout: Layout, order: Sequence[int], stepping: list[bool]) -> Iterator[list[Bucket]]:
    """The buckets to update, in the order in which forward needs them, a few to each call."""
    buckets = (layout.plan.buckets[number] for number in reversed(order))
    needed = [bucket for bucket in buckets if any(stepping[span.param] for span in bucket.spans)]
    limit = layout.traits.update_wave_bytes(layout.bucket_bytes, layout.plan.world_size)
    return layout.waves(needed, limit)


def _mark_written(layout: Layout, stepping: list[bool], inner_class: InnerClass) -> None:
    """Makes a backward through the old weights raise, if it does after a plain step.

    Old GAN loops rely on the steps that autograd misses: fused ones, and writes to ``p.data``.
    """
    params, unseen = layout.params, inner_class.writes_unseen
    seen = [not (unseen or group.get("fused")) for group in params.groups]
    triples = zip(params.tensors, stepping, params.group_of)
    torch.autograd.graph.increment_version([p for p, on, group in triples if on and seen[group]])


def _wants_averaging(handshake: Handshake) -> bool:
    reasons = Unaveraged.ASSIGNED | Unaveraged.LOCAL | _IN_BACKWARD
    return handshake.flags & reasons == Unaveraged.ASSIGNED


def _in_backward(handshake: Handshake) -> str:
    if handshake.flags & _TOO_LATE or handshake.followers:
        raise RuntimeError(
            "step() was called during a backward pass that had begun to average its gradients; "
            'call it after backward() has returned, or pass grad_sync="external"'
        )
    return (
        "step() is called during backward, when each rank has gradients of its own; call it after "
        "backward() has returned"
    )


class Stepper:
    """The steps of one optimizer that has peers, under one layout."""

    def __init__(self, averager: Averager, local: LocalState, overlap: Overlap, steps: int) -> None:
        reducer = averager.reducer
        assert reducer is not None
        self.steps = steps
        self._averager, self._local, self._overlap = averager, local, overlap
        self._reducer, self._channel, self._layout = reducer, reducer.channel, reducer.store.layout
        self._replicas = ReplicaCheck(self._layout.params, self._channel, local.inner_class)
        self._scratch = scratch.Scratch(reducer)
        overlap.lay_out(self._layout.params)

    def step(self) -> str | None:
        """Takes the step, or changes nothing and returns why the ranks are no longer replicas."""
        ddp.notify_join(self._channel)
        with self._channel.monitor.propagating_interrupts(Operation.STEP.value):
            self._replicas.check_earlier_steps()
            if _torch.autograd.running_task() != -1:
                return self._refuse_in_backward()
            edits = self._local.stage(may_deactivate=True)
            if _may_write_gradients(self._local):
                self._scratch.detach_products()
            handshake, gradients = self._agree(edits)
            if handshake.followers:  # whose rates and weights may lag
                self._lead(handshake, gradients, edits)
            elif difference := self._difference(handshake, gradients, edits):
                return difference
            self._update_and_gather(handshake, gradients, edits, self._choose_overlapped())
        return None

    def follow(self, handshake: Handshake) -> None:
        """The same phases on a rank that has run out of inputs, under Join."""
        if _wants_averaging(handshake):
            return backward.average_assigned(self._averager)
        self._check_under_join(handshake, None)
        gradients, edits = uneven_inputs.follow(self._channel, self._local, self._source())
        self._update_and_gather(handshake, gradients, edits, set())

    def finish_last_step(self) -> None:
        self._overlap.drain_pending_gathers()
        self._replicas.collect()

    def await_verdicts(self) -> None:
        """Raises if the last steps have mixed the ranks' values. This waits for the device."""
        self._replicas.check_earlier_steps(wait=True)

    # Agreeing.

    def _agree(self, edits: Edits | None) -> tuple[Handshake, StepGradients]:
        handshake, gradients = self._handshake(edits)
        while _wants_averaging(handshake):
            with self._channel.propagating_errors(Operation.STEP.value):
                backward.average_assigned(self._averager)
            handshake, gradients = self._handshake(edits)
        return handshake, gradients

    def _source(self) -> StepGradients:
        return StepGradients(self._layout, self._reducer.store)

    def _handshake(self, edits: Edits | None) -> tuple[Handshake, StepGradients]:
        grads = [param.grad for param in self._layout.params.locals]
        flags = self._averager.unaveraged(grads) | _STATE_IN_USE * self._local.view.active
        flags |= _STATE_EDITED * bool(edits and edits.entries)
        gradients, channel = self._source().take(grads), self._channel
        if gradients.wholes:
            flags |= _WHOLE
            flags |= _SHARED * (_may_write_gradients(self._local) and gradients.share_memory())
        with torch.no_grad():
            digests, written = self._replicas.digests(gradients)
        claim = Operation.STEP, channel.number, int(flags), digests
        return channel.control.handshake(*claim, payload=written), gradients

    def _difference(
        self, handshake: Handshake, gradients: StepGradients, edits: Edits | None
    ) -> str | None:
        if handshake.flags & _IN_BACKWARD:
            return _in_backward(handshake)
        if handshake.flags & _SHARED:
            return "its step may write to a gradient that two parameters share; give each a clone()"
        with torch.no_grad():
            unaveraged, whole = handshake.flags & Unaveraged.LOCAL, handshake.flags & _WHOLE
            found = self._replicas.difference(handshake, gradients, bool(unaveraged), bool(whole))
        return found or (self._local.difference(edits) if handshake.flags & _STATE_EDITED else None)

    def _refuse_in_backward(self) -> str:
        channel = self._channel
        if (running := backward.current()) is not None:
            running.await_peers(channel.context)  # handshakes go in order
        sharded = all_unfetched(param.grad for param in self._layout.params.locals)
        flags = _IN_BACKWARD | _TOO_LATE * any(g and g.unfinished for g in sharded)
        self._averager.stepped_in_pass = True
        return _in_backward(channel.control.handshake(Operation.STEP, channel.number, flags))

    def _lead(self, handshake: Handshake, gradients: StepGradients, edits: Edits | None) -> None:
        self._check_under_join(handshake, gradients.stepping)
        written = self._replicas.flagged(handshake.payload)
        uneven_inputs.lead(self._channel, self._local, gradients, edits, written)

    def _check_under_join(self, handshake: Handshake, stepping: list[bool] | None) -> None:
        if handshake.flags & (Unaveraged.LOCAL | _IN_BACKWARD):
            raise RuntimeError(
                "step() was called with gradients that no backward pass has averaged, when some "
                "ranks had run out of inputs under Join; use the plain optimizer for such a loop"
            )
        if not Agreed(*handshake.agreed).present:
            params = self._layout.params
            raise RuntimeError(agreement.gradient_difference(self._channel, params, stepping))

    # Updating and gathering.

    def _choose_overlapped(self) -> set[int]:
        if not self._overlap.is_on:
            return set()
        self._replicas.forget_views()
        self._layout.flat_views.clear()
        return self._overlap.choose()

    def _update_and_gather(
        self, handshake: Handshake, gradients: StepGradients, edits: Edits | None, overlap: set[int]
    ) -> None:
        layout, control = self._layout, self._channel.control
        gather = Gather(layout, math.inf if overlap else 2 * layout.bucket_bytes)
        with self._channel.propagating_errors(Operation.STEP.value), torch.no_grad():
            in_use = bool(handshake.flags & _STATE_IN_USE) or handshake.followers
            with self._local.averages.stepping(gather), _torch.autograd.phase("update"):
                with self._lent(handshake, gradients), self._own_rng():
                    with self._local.stepping(edits, in_use):
                        self._update_and_send(gradients, gather, bool(overlap))
            _mark_written(layout, gradients.stepping, self._local.inner_class)
            self._replicas.note_step()
            if overlap:
                self._overlap.leave_under_way(gather, overlap)
            else:
                with _torch.autograd.phase("gather"):
                    gather.finish_all()
            self._local.end_step(in_use)
        self.steps += 1
        control.steps = max(control.steps, self.steps)
        self._averager.note_step()

    def _lent(
        self, handshake: Handshake, gradients: StepGradients
    ) -> contextlib.AbstractContextManager[None]:
        if not _may_write_gradients(self._local):
            return contextlib.nullcontext()
        return self._scratch.lent(gradients, some_plain=bool(handshake.flags & _WHOLE))

    def _own_rng(self) -> contextlib.AbstractContextManager[None]:
        inner_class = self._local.inner_class
        if inner_class.base is not None:  # torch's classes draw nothing
            return contextlib.nullcontext()
        return own_rng(self._channel, self._layout.params.devices, self.steps, inner_class.draws)

    def _measured(self, wave: list[Bucket]) -> list[Bucket]:
        self._replicas.measure(span.param for bucket in wave for span in bucket.spans)
        return wave

    def _update_and_send(self, gradients: StepGradients, gather: Gather, overlap: bool) -> None:
        """Each wave's all-gather runs while the next is updated."""
        layout, updater = self._layout, self._local.updater
        assert updater is not None
        if not updater.inner_class.elementwise:  # all is updated at once
            self._replicas.measure(range(len(layout.params)))
        updater.begin(gradients, gather)
        waves = map(self._measured, _waves(layout, self._reducer.order, gradients.stepping))
        for wave in updater.update_all(waves, gradients, gather):
            # With overlap, a layer should not wait for the rest of its wave.
            alone = overlap or layout.traits.ordered
            for buckets in [[bucket] for bucket in wave] if alone else [wave]:
                gather.share(buckets, self._channel.on(layout.device(buckets[0])))
        updater.end()
