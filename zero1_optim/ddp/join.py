"""Join: a rank that has run out of inputs still owns a shard, and must go on updating it.

Join calls a hook once for each iteration of the other ranks, but does not say how many backward
passes and steps an iteration has. So a *follower* thread takes part in whatever handshake they come
to next. It costs nothing outside Join.

Note [Turns under Join]
    On a rank that has run out, the main thread launches Join's and DDP's collectives, and the
    follower launches ours. On an accelerator they must keep the order of the other ranks: see Note
    [Launch order]. So those shake hands, as `Operation.JOIN_TURN`, before each joinable's
    collectives. That lets the main thread launch its stand-ins for them, and the follower launches
    only while the main thread waits for the next turn.
"""

import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
from torch.distributed.algorithms.join import Join, JoinHook

from .. import _torch
from ..comm.channel import Channel
from ..comm.context import CommContext
from ..comm.control import Handshake, Operation
from ..comm.host_copier import stream_apart
from ..comm.link import Worker
from ..comm.peer_channel import PeerChannel
from ..layout.parameters import Parameters
from . import discovery

_sessions: dict[CommContext, "_Session"] = {}


class FollowHook(JoinHook):
    def __init__(
        self, channel: Channel, params: Callable[[], Parameters], divide_by_all: bool
    ) -> None:
        self.number, self.params, self.divide_by_all = channel.number, params, divide_by_all
        self.context = channel.context if isinstance(channel, PeerChannel) else None
        _watch_joins()

    @_torch.compiler.never_compile
    def main_hook(self) -> None:
        if self.context is not None:
            future = _sessions[self.context].follow().future
            if future.done():
                future.result()

    @_torch.compiler.never_compile
    def post_hook(self, is_last_joiner: bool) -> None:
        if self.context in _sessions:  # else another optimizer's hook has seen to the context
            try:
                _sessions[self.context].finish()
            finally:
                del _sessions[self.context]


def make_joinable(optimizer: object) -> None:
    _torch.join.make_joinable(optimizer)


def is_joining(context: CommContext) -> bool:
    return context in _sessions


def divides_by_all(channel: PeerChannel) -> bool:
    """If not, gradients are divided by the number of ranks that still have inputs."""
    hook = _hook_of(channel)
    return hook is None or hook.divide_by_all


def notify_join(channel: PeerChannel, backward: object = None) -> None:
    """An optimizer is reached by a ``backward`` pass, or else is about to step."""
    if (hook := _hook_of(channel)) is not None:
        _sessions[channel.context].notify(hook, backward)


def _hook_of(channel: PeerChannel) -> FollowHook | None:
    session = _sessions.get(channel.context)
    return session.hooks.get(channel.number) if session else None


@functools.cache
def _watch_joins() -> None:
    _torch.join.around_join(_inside, _before_own, _before_shadow)


@contextlib.contextmanager
def _inside(join: Join) -> Iterator[None]:
    hooks = [hook for _, hook in _torch.join.join_members(join) if isinstance(hook, FollowHook)]
    ours = [(hook.context, hook) for hook in hooks if hook.context is not None]
    for context, hook in ours:
        if context not in _sessions:
            _sessions[context] = _Session(context, join, hook.params().devices)
        _sessions[context].hooks[hook.number] = hook
    try:
        yield
    finally:
        for context, _ in ours:
            _sessions.pop(context, None)


@_torch.compiler.never_compile
def _before_own(joinable: object) -> None:
    for session in list(_sessions.values()):
        if (turn := session.turns.get(id(joinable))) is not None:
            session.context.control.handshake(Operation.JOIN_TURN, turn)


@_torch.compiler.never_compile
def _before_shadow(joinable: object) -> None:
    for session in list(_sessions.values()):
        if (turn := session.turns.get(id(joinable))) is not None:
            session.await_turn(turn)


def _announces(joinable: object) -> bool:
    """Whether it calls ``notify_join_context``, as torch asks, but enforces only for the first."""
    members = (member for cls in type(joinable).__mro__ for member in vars(cls).values())
    functions = map(inspect.unwrap, filter(inspect.isfunction, members))
    return any("notify_join_context" in function.__code__.co_names for function in functions)


class _Session:
    """One context, for as long as it is inside one Join."""

    def __init__(self, context: CommContext, join: Join, devices: list[torch.device]) -> None:
        self.context, self._devices = context, devices
        self.joinables, hooks = zip(*_torch.join.join_members(join))
        self._first = hooks[0] if isinstance(hooks[0], FollowHook) else None
        self.hooks: dict[int, FollowHook] = {}  # by the numbers of their members
        self._follower: _Follower | None = None
        self._counted: object = None  # the backward pass that Join last heard of
        pairs = zip(self.joinables[1:], hooks[1:])
        others = [joinable for joinable, hook in pairs if not isinstance(hook, FollowHook)]
        ordered = any(device.type != "cpu" for device in devices) and all(map(_announces, others))
        # By id(), the joinables that the main thread launches for. See Note [Turns under Join].
        self.turns = {id(j): n for n, j in enumerate([self.joinables[0], *others]) if ordered}

    def await_turn(self, turn: int) -> None:
        """A rank follows only once its first count has shown that others still have inputs."""
        if self._follower is None and turn == 0:
            self.context.control.handshake(Operation.JOIN_TURN, turn)
        else:
            self.follow().await_turn(turn)

    def notify(self, hook: FollowHook, backward: object) -> None:
        """Without a wrapper, Join counts each backward pass, and each step of its first joinable.

        A pass is counted at whichever optimizer it reaches first, as that differs between ranks.
        """
        if self._first is None or (backward is None and hook is not self._first):
            return
        if backward is None or backward is not self._counted:
            self._counted = backward
            if any(w.joining for w in discovery.wrappers(self._first.params().numbers)):
                raise ValueError("list the model first: Join([ddp_model, optimizer])")
            Join.notify_join_context(self.joinables[0])

    def follow(self) -> "_Follower":
        if self._follower is None:
            for member in self.context.members.copy().values():
                member.begin_following()
            self._follower = _Follower(self.context, self._devices, bool(self.turns))
        return self._follower

    def finish(self) -> None:
        if self._follower is None:
            self.context.control.handshake(Operation.JOIN_END)
        else:
            self._follower.finish()


class _Follower:
    """The thread of a rank that has run out.

    It has streams of its own. The caller's wait for Join's next all-reduce, which the other ranks
    reach only after the follower has done its part.
    """

    def __init__(
        self, context: CommContext, devices: list[torch.device], takes_turns: bool
    ) -> None:
        self._context, self._worker, self._takes_turns = context, Worker("join"), takes_turns
        # The turn that the main thread waits for, and what lets it go on.
        self._waiting: Future[tuple[int, Future[None]]] = Future()
        self._streams = {d: stream_apart(d) for d in set(devices) if d.type != "cpu"}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.get_device_module(device).current_stream(device))
        context.monitor.following = True
        self.future = self._worker.submit(self._follow)

    def await_turn(self, turn: int) -> None:
        reached: Future[None] = Future()
        self._waiting.set_result((turn, reached))
        concurrent.futures.wait([reached, self.future], return_when="FIRST_COMPLETED")
        if not reached.done():
            self.future.result()

    def finish(self) -> None:
        try:
            self.future.result()
        finally:
            self._worker.stop()
            self._context.monitor.following = False
        for device, stream in self._streams.items():
            torch.get_device_module(device).current_stream(device).wait_stream(stream)

    def _follow(self) -> None:
        context = self._context
        with context.monitor.propagating_errors("Join"):
            for device, stream in self._streams.items():
                torch.get_device_module(device).set_device(device)
                torch.get_device_module(device).set_stream(stream)
            while (theirs := context.control.handshake(None)).operation is not Operation.JOIN_END:
                self._take_part(theirs)

    def _take_part(self, handshake: Handshake) -> None:
        context, operation = self._context, handshake.operation
        if self._takes_turns and operation is not Operation.BACKWARD:
            context.monitor.wait(self._waiting, "Join")
        if operation is Operation.JOIN_TURN:
            turn, reached = self._waiting.result()
            if turn == handshake.member:  # else a joinable has spoken twice in one iteration
                self._waiting = Future()
                reached.set_result(None)
        elif operation is Operation.BACKWARD_END:
            next(iter(context.members.values())).follow(handshake)  # for all of them
        elif operation is Operation.STEP:
            context.members[handshake.member].follow(handshake)
        elif operation not in (Operation.BACKWARD, Operation.DDP_FORWARD):
            raise context.monitor.fail(
                f"{operation.value} needs every rank, but some have run out of inputs; call it "
                "outside Join"
            )
