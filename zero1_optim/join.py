"""Uneven inputs: a rank that has run out still owns a shard, and must go on updating it.

Join calls a hook once for each iteration of the other ranks, but does not say how many backward
passes and steps an iteration has. So a thread follows whatever they do at the gate.
"""

import weakref
from concurrent.futures import Future

import torch
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from . import _torch
from .comm.gate import Point
from .comm.link import Worker
from .comm.team import Team
from .engine import Engine
from .gradients import ddp
from .gradients.backward import finish_rounds

# The teams inside a Join, each with its follower once this rank has run out.
_joining: dict[Team, "tuple[Worker, Future[None]] | None"] = {}


class FollowHook(JoinHook):
    def __init__(self, joinable: Joinable, engine: Engine, divide_by_all: bool) -> None:
        engine.prepare()
        self._joinable, self._engine = weakref.ref(joinable), engine
        if engine.team is not None and engine.averager.reducer is not None:
            _joining[engine.team] = None
            engine.averager.reducer.divide_by_all = divide_by_all
            engine.notify_join = self._notify

    def main_hook(self) -> None:
        team = self._engine.team
        if team is None:
            return
        follower = _joining[team]
        if follower is None:
            for member in list(team.members.values()):
                member.begin_following()
            team.watch.following = True
            worker = Worker("join")
            _joining[team] = worker, worker.submit(_follow, team, self._engine.params.devices[0])
        elif follower[1].done():
            follower[1].result()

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
            return
        try:
            follower[1].result()
        finally:
            follower[0].stop()
            engine.team.watch.following = False

    def _notify(self) -> None:
        joinable = self._joinable()
        assert joinable is not None
        config = _torch.join_config(joinable)
        if config.enable and config.is_first_joinable:
            if any(wrapper.joining for wrapper in ddp.wrappers(self._engine.params.numbers)):
                raise ValueError("list the model first: Join([ddp_model, optimizer])")
            Join.notify_join_context(joinable)


def _follow(team: Team, device: torch.device) -> None:
    with team.watch.together("Join"):
        torch.get_device_module(device).set_device(device)
        while (meeting := team.gate.meet(None)).point is not Point.JOIN_END:
            if meeting.point is Point.BACKWARD_END:
                finish_rounds(team, meeting)
            elif meeting.point is Point.STEP:
                team.members[meeting.member].follow_step(meeting)
            elif meeting.point is not Point.BACKWARD:
                raise team.watch.fail(
                    f"{meeting.point.value} needs every rank, but some have run out of inputs; "
                    "call it outside Join"
                )
