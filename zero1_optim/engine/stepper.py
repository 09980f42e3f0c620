"""One step: agree on the gradients, update the shard, and share it, a few buckets at a time."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ..comm import codec
from ..comm.gate import Meeting, Point, digest
from ..comm.versioned import VersionedService
from ..gradients.averager import Averager
from ..gradients.round import Reducer
from ..gradients.source import Source
from ..layout.parameters import Layout, hyperparameters
from ..layout.plan import Bucket, update_wave_limit
from ..overlap import Overlap
from ..update.gather import Weights
from ..update.updater import Shard
from . import agreement
from .edits import Edits

_UNAVERAGED = 1  # a flag at the gate


def step_alone(layout: Layout, shard: Shard) -> None:
    """Without peers, a shard is only needed for master weights."""
    gradients = Source(layout, None, sparse=True).take([p.grad for p in layout.params.tensors])
    weights = Weights(layout, math.inf)
    shard.begin(gradients, weights)
    for wave in _waves(layout, layout.plan.order, gradients.stepping):
        shard.update(wave, gradients, weights)
    weights.finish_all()
    _mark_written(layout, gradients.stepping)


def _waves(layout: Layout, order: Sequence[int], stepping: list[bool]) -> Iterator[list[Bucket]]:
    """The buckets to update, in the order in which forward needs them, a few to each call."""
    buckets = (layout.plan.buckets[number] for number in reversed(order))
    needed = [bucket for bucket in buckets if any(stepping[span.param] for span in bucket.spans)]
    limit = update_wave_limit(layout.bucket_bytes, layout.plan.world_size, layout.on_cpu)
    return layout.waves(needed, limit)


def _mark_written(layout: Layout, stepping: list[bool]) -> None:
    """Makes a backward through the old weights raise, as it does after a plain step."""
    stepped = [param for param, on in zip(layout.params.tensors, stepping) if on]
    torch.autograd.graph.increment_version(stepped)


class Stepper:
    """The steps of one optimizer that has peers."""

    def __init__(
        self,
        number: int,
        averager: Averager,
        service: VersionedService,
        overlap: Overlap,
        sparse: bool,
    ) -> None:
        self.steps = 0
        self._number, self._averager, self._service = number, averager, service
        self._overlap, self._sparse = overlap, sparse
        self.edits: Edits
        self._warned: set[str] = set()
        self._leading: Source | None = None

    @property
    def _reducer(self) -> Reducer:
        assert self._averager.reducer is not None
        return self._averager.reducer

    def step(self, shard: Shard) -> None:
        layout, team = self._reducer.store.layout, self._reducer.transports.team
        params = layout.params
        while True:
            grads = [param.grad for param in params.tensors]
            flags = _UNAVERAGED * self._averager.unaveraged(grads)
            edited = b"" if "weights" in self._warned else self.edits.flags()
            mask = digest(bytes([grad is not None for grad in grads]))
            groups = digest(
                [sorted(g.items()) for g in agreement.show_hyperparameters(params.groups)]
            )
            self._leading = Source(layout, self._reducer.store, self._sparse).take(grads)
            meeting = team.gate.meet(Point.STEP, self._number, flags, (mask, groups), edited)
            if not meeting.flags & _UNAVERAGED:
                break
            self._leading = None
            del grads
            with team.watch.together(Point.STEP.value):
                self._averager.finish_round()
        gradients = self._leading
        try:
            self._check(meeting, gradients.stepping)
            if meeting.followers:
                for device in set(params.devices) if not layout.on_cpu else ():
                    # `lead` reads the gradients on another thread, and so on another stream.
                    torch.get_device_module(device).synchronize(device)
                self._find_leader(following=False)
                team.gate.union(b"\0", Point.STEP.value)  # until the followers have their copies
        finally:
            self._leading = None
        self._update(shard, gradients, overlap=self._overlap.enabled)

    def follow(self, shard: Shard, meeting: Meeting) -> None:
        """Under Join, steps with the gradients and rates of a rank that still has inputs."""
        if meeting.flags & _UNAVERAGED:
            self._averager.finish_round(following=True)
            return
        layout, team = self._reducer.store.layout, self._reducer.transports.team
        self._check(meeting, None)
        leader = self._find_leader(following=True)
        told = team.watch.ask(leader, f"step/{self._number}", "its step, under Join")
        team.gate.union(b"\0", Point.STEP.value)
        gradients = Source(layout, self._reducer.store, self._sparse).from_leader(told)
        for group, values in zip(layout.params.groups, told["groups"]):
            for key, value in values.items():
                old = group.get(key)
                group[key] = old.copy_(value) if isinstance(old, Tensor) else value
        self._update(shard, gradients, overlap=False)

    @contextlib.contextmanager
    def lead(self, sender: int) -> Iterator[dict[str, Any]]:
        """What a follower needs for this step. Runs on the responder, while this rank waits."""
        assert self._leading is not None
        params = self._reducer.store.layout.params
        told = self._leading.for_follower(sender)
        told["groups"] = [codec.encodable(hyperparameters(group)) for group in params.groups]
        self._reducer.transports.team.side.copier.mark(set(params.devices))
        yield told

    def _find_leader(self, following: bool) -> int:
        team = self._reducer.transports.team
        active = bytearray(team.link.size)
        active[team.link.rank] = not following
        return team.gate.union(bytes(active), Point.STEP.value).index(1)

    def _check(self, meeting: Meeting, stepping: list[bool] | None) -> None:
        """Every rank takes the same branches here, as they follow from the meeting."""
        team, params = self._reducer.transports.team, self._reducer.store.layout.params
        same_gradients, same_groups = meeting.agreed
        if not same_gradients:
            raise RuntimeError(agreement.gradient_difference(team, params, stepping))
        if meeting.followers:  # whose rates and weights may lag
            return
        if not same_groups and "groups" not in self._warned:
            self._complain("groups", agreement.hyperparameter_difference(team, params.groups))
        if meeting.payload:
            self.edits.compare(meeting.payload, wait=self.steps == 0)
        if "weights" not in self._warned:
            self._complain("weights", self.edits.difference(team.watch.name))

    def _complain(self, topic: str, difference: str | None) -> None:
        """A difference from the start is a mistake; a later one should not end a long job."""
        if difference is not None:
            if self.steps == 0:
                raise ValueError(difference)
            self._warned.add(topic)
            warnings.warn(
                f"{difference}. Each piece now follows the rank that owns it", stacklevel=2
            )

    def _update(self, shard: Shard, gradients: Source, overlap: bool) -> None:
        reducer = self._reducer
        layout, team, stepping = reducer.store.layout, reducer.transports.team, gradients.stepping
        params = layout.params
        weights = Weights(layout, math.inf if overlap else 2 * layout.bucket_bytes)
        with team.watch.together(Point.STEP.value), torch.no_grad():
            with self._service.changing(), _torch.phase("update"):
                shard.begin(gradients, weights)
                for wave in _waves(layout, reducer.order, stepping):
                    shard.update(wave, gradients, weights)
                    # With overlap, a layer should not wait for the rest of its wave.
                    alone = overlap or not layout.on_cpu
                    for buckets in [[bucket] for bucket in wave] if alone else [wave]:
                        weights.share(buckets, reducer.transports.on(layout.device(buckets[0])))
                shard.note_stepped(stepping)
                team.side.copier.mark(set(params.devices))
            _mark_written(layout, stepping)
            self.edits.note_step()
            if overlap:
                self._overlap.leave_under_way(params, weights)
            else:
                with _torch.phase("gather"):
                    weights.finish_all()
        self.steps += 1
        team.gate.steps = max(team.gate.steps, self.steps)
        self._averager.stepped()
        reducer.store.note_step()
