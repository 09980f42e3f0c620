"""Uneven inputs: a rank that has run out still owns a shard, and must go on updating it.

Join calls a hook once for each iteration of the other ranks, but does not say how many backward
passes and steps an iteration has. So a thread follows whatever they do at the gate.
"""

import weakref

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from .. import _torch
from ..comm.gate import Point
from ..comm.link import Worker
from ..comm.rpc import stream_apart
from ..comm.team import Team
from ..gradients import ddp
from ..gradients.backward import finish_rounds
from .engine import Engine

# The teams inside a Join, each with its follower once this rank has run out.
_joining: dict[Team, "_Follower | None"] = {}


class FollowHook(JoinHook):
    def __init__(self, joinable: Joinable, engine: Engine, divide_by_all: bool) -> None:
        engine.prepare()
        self._joinable, self._engine = weakref.ref(joinable), engine
        if engine.team is not None and engine.averager.reducer is not None:
            _joining[engine.team] = None
            engine.averager.reducer.divide_by_all = divide_by_all
            engine.notify_join = self._notify

    @_torch.never_compile
    def main_hook(self) -> None:
        team = self._engine.team
        if team is None:
            return
        follower = _joining[team]
        if follower is None:
            for member in list(team.members.values()):
                member.begin_following()
            _joining[team] = _Follower(team, self._engine.params.devices)
        elif follower.future.done():
            follower.future.result()

    @_torch.never_compile
    def post_hook(self, is_last_joiner: bool) -> None:
        engine = self._engine
        engine.notify_join = lambda: None
        if engine.averager.reducer is not None:
            engine.averager.reducer.divide_by_all = True
        if engine.team not in _joining:  # another optimizer's hook has seen to the team
            return
        follower = _joining.pop(engine.team)
        if follower is None:
            engine.team.gate.meet(Point.JOIN_END)
        else:
            follower.finish()

    def _notify(self) -> None:
        joinable = self._joinable()
        assert joinable is not None
        config = _torch.join_config(joinable)
        if config.enable and config.is_first_joinable:
            if any(wrapper.joining for wrapper in ddp.wrappers(self._engine.params.numbers)):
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
        team.watch.following = True
        self.future = self._worker.submit(self._follow)

    def finish(self) -> None:
        try:
            self.future.result()
        finally:
            self._worker.stop()
            self._team.watch.following = False
        for device, stream in self._streams.items():
            torch.get_device_module(device).current_stream(device).wait_stream(stream)

    def _follow(self) -> None:
        team = self._team
        with team.watch.together("Join"):
            for device, stream in self._streams.items():
                torch.get_device_module(device).set_device(device)
                torch.get_device_module(device).set_stream(stream)
            while (meeting := team.gate.meet(None)).point is not Point.JOIN_END:
                if meeting.point is Point.BACKWARD_END:
                    finish_rounds(team, meeting)
                elif meeting.point is Point.STEP:
                    team.members[meeting.member].follow_step(meeting)
                elif meeting.point not in (Point.BACKWARD, Point.DDP_REBUILD):
                    raise team.watch.fail(
                        f"{meeting.point.value} needs every rank, but some have run out of inputs; "
                        "call it outside Join"
                    )
