"""Uneven inputs: a rank that has run out still owns a shard, and must go on updating it.

Join calls a hook once for each iteration of the other ranks, but does not say how many backward
passes and steps an iteration has. So a thread follows whatever they do at the gate.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook

from .. import _torch
from .._registry import registry
from ..comm import codec
from ..comm.channel import Channel
from ..comm.gate import Point
from ..comm.link import Worker
from ..comm.rpc import stream_apart
from ..comm.team import Team
from ..ddp import discovery
from ..gradients.backward import finish_rounds
from ..gradients.source import Source
from ..layout.parameters import hyperparameters
from ..state.edits import Edits
from ..state.local_state import LocalState
from ..update.reshard import map_value

if TYPE_CHECKING:
    from .engine import Engine


def lead(
    channel: Channel, local: LocalState, gradients: Source, edits: Edits | None, written: list[int]
) -> None:
    """In a step, offers the ranks that have run out all that the loop has done meanwhile.

    ``written`` are the parameters that it may have edited.
    """
    params, owners = local.layout.params, local.layout.owners
    state = {
        n: map_value(entry, copy.deepcopy) for n, entry in (edits.entries if edits else {}).items()
    }

    @contextlib.contextmanager
    def serve(sender: int, owner: int) -> Iterator[dict[str, Any]]:
        told = gradients.for_follower(owner)
        told["groups"] = [codec.encodable(hyperparameters(group)) for group in params.groups]
        told["state"] = {n: entry for n, entry in state.items() if owner in owners[n]}
        told["weights"] = {n: params.locals[n].detach() for n in written if owner in owners[n]}
        channel.mark(set(params.devices))
        yield told

    for device in set(params.devices) if not params.on_cpu else ():
        torch.get_device_module(device).synchronize(device)  # `serve` runs on another stream
    channel.serve("step", serve)
    try:
        _find_leader(channel)
        channel.gate.union(b"\0", Point.STEP.value)  # until the followers have their copies
    finally:
        channel.withdraw("step")


def follow(channel: Channel, local: LocalState, gradients: Source) -> tuple[Source, Edits | None]:
    """The other side of `lead`."""
    params, edits = local.layout.params, local.stage()
    leader, owner = _find_leader(channel), channel.topology.owner
    told = channel.ask(leader, "step", "its step, under Join", owner=owner)
    if told["state"]:
        edits = local.edits((edits.entries if edits else {}) | told["state"])
    channel.gate.union(b"\0", Point.STEP.value)
    for number, weights in told["weights"].items():
        params.locals[number].data.copy_(weights)
    for group, values in zip(params.groups, told["groups"]):
        for key, value in values.items():
            old = group.get(key)
            group[key] = old.copy_(value) if isinstance(old, Tensor) else value
    return gradients.from_leader(told), edits


def _find_leader(channel: Channel) -> int:
    active = bytearray(channel.size)
    active[channel.rank] = not channel.following
    return channel.gate.union(bytes(active), Point.STEP.value).index(1)


class FollowHook(JoinHook):
    def __init__(self, joinable: Any, engine: "Engine", divide_by_all: bool) -> None:
        engine.prepare()
        self._joinable, self._engine = weakref.ref(joinable), engine
        self._team = engine.channel.team if engine.channel else None
        if self._team is not None and engine.averager.reducer is not None:
            registry.joining[self._team] = None
            engine.averager.reducer.divide_by_all = divide_by_all
            engine.notify_join = self._notify

    @_torch.never_compile
    def main_hook(self) -> None:
        team = self._team
        if team is None:
            return
        follower = registry.joining[team]
        if follower is None:
            members: list[Any] = list(team.members.values())
            for member in members:
                member.begin_following()
            registry.joining[team] = _Follower(team, self._engine.params.devices)
        elif follower.future.done():
            follower.future.result()

    @_torch.never_compile
    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        engine.notify_join = lambda: None
        if engine.averager.reducer is not None:
            engine.averager.reducer.divide_by_all = True
        if self._team is None or self._team not in registry.joining:
            return  # another optimizer's hook has seen to the team
        follower = registry.joining.pop(self._team)
        if follower is None:
            self._team.gate.meet(Point.JOIN_END)
        else:
            follower.finish()

    def _notify(self) -> None:
        joinable = self._joinable()
        assert joinable is not None
        config = _torch.join_config(joinable)
        if config.enable and config.is_first_joinable:
            if any(wrapper.joining for wrapper in discovery.wrappers(self._engine.params.numbers)):
                raise ValueError("list the model first: Join([ddp_model, optimizer])")
            Join.notify_join_context(joinable)


class _Follower:
    """The thread of a rank that has run out.

    It has streams of its own. The caller's wait for Join's next all-reduce, which the other ranks
    reach only after the follower has done its part.
    """

    def __init__(self, team: Team, devices: list[torch.device]) -> None:
        self._team, self._worker = team, Worker("join")
        self._streams = {d: stream_apart(d) for d in set(devices) if d.type != "cpu"}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.get_device_module(device).current_stream(device))
        team.monitor.following = True
        self.future = self._worker.submit(self._follow)

    def finish(self) -> None:
        try:
            self.future.result()
        finally:
            self._worker.stop()
            self._team.monitor.following = False
        for device, stream in self._streams.items():
            torch.get_device_module(device).current_stream(device).wait_stream(stream)

    def _follow(self) -> None:
        team = self._team
        members: dict[int, Any] = team.members
        with team.monitor.together("Join"):
            for device, stream in self._streams.items():
                torch.get_device_module(device).set_device(device)
                torch.get_device_module(device).set_stream(stream)
            while (meeting := team.gate.meet(None)).point is not Point.JOIN_END:
                if meeting.point is Point.BACKWARD_END:
                    finish_rounds(team, meeting)
                elif meeting.point is Point.STEP:
                    members[meeting.member].stepper.follow(meeting)
                elif meeting.point not in (Point.BACKWARD, Point.DDP_FORWARD):
                    raise team.monitor.fail(
                        f"{meeting.point.value} needs every rank, but some have run out of inputs; "
                        "call it outside Join"
                    )
