"""Uneven inputs: a rank that has run out still owns a shard, and must go on updating it.

Join calls a hook once for each iteration of the other ranks, but does not say how many backward
passes and steps an iteration has. So a thread follows whatever they do at the gate.

Note [Turns under Join]
    On a rank that has run out, the main thread launches Join's and DDP's collectives, and the
    follower launches ours. On an accelerator they must keep the order of the other ranks: see Note
    [Launch order]. So those meet at `Operation.JOIN_TURN` before each of Join's counts and each forward
    pass of a wrapper. That meeting lets the main thread launch what belongs to it, and the follower
    launches only while the main thread waits for the next.
"""

import concurrent.futures
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._registry import registry
from ..comm import codec
from ..comm.channel import Channel
from ..comm.context import CommContext
from ..comm.control import Operation
from ..comm.link import Worker
from ..comm.rpc import stream_apart
from ..ddp import discovery
from ..gradients.backward import finish_rounds
from ..gradients.step_gradients import StepGradients
from ..layout.parameters import hyperparameters
from ..state.edits import Edits
from ..state.local_state import LocalState
from ..state.reshard import map_value

if TYPE_CHECKING:
    from .engine import Engine


def lead(
    channel: Channel,
    local: LocalState,
    gradients: StepGradients,
    edits: Edits | None,
    written: list[int],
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
        channel.bitwise_or(b"\0", Operation.STEP.value)  # until the followers have their copies
    finally:
        channel.withdraw("step")


def follow(
    channel: Channel, local: LocalState, gradients: StepGradients
) -> tuple[StepGradients, Edits | None]:
    """The other side of `lead`."""
    params, edits = local.layout.params, local.stage()
    leader, owner = _find_leader(channel), channel.topology.owner
    told = channel.ask(leader, "step", "its step, under Join", owner=owner)
    if told["state"]:
        edits = local.edits((edits.entries if edits else {}) | told["state"])
    channel.bitwise_or(b"\0", Operation.STEP.value)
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
    return channel.bitwise_or(bytes(active), Operation.STEP.value).index(1)


class FollowHook(JoinHook):
    def __init__(self, engine: "Engine", divide_by_all: bool) -> None:
        engine.prepare()
        self.engine, self.divide_by_all = engine, divide_by_all
        self.context = engine.channel.context if engine.channel else None
        if "join" not in registry.watching:
            registry.watching.add("join")
            _torch.around_join(_inside, _before_count, _before_wrapper)

    @_torch.never_compile
    def main_hook(self) -> None:
        if self.context is not None:
            future = registry.joining[self.context].follow().future
            if future.done():
                future.result()

    @_torch.never_compile
    def post_hook(self, is_last_joiner: bool) -> None:
        if self.context in registry.joining:  # else another optimizer's hook has seen to the team
            registry.joining.pop(self.context).finish()


@contextlib.contextmanager
def _inside(join: Join) -> Iterator[None]:
    members = _torch.join_members(join)
    hooks = [hook for _, hook in members if isinstance(hook, FollowHook) and hook.context]
    for hook in hooks:
        assert hook.context is not None
        if hook.context not in registry.joining:
            registry.joining[hook.context] = _Session(
                hook.context, join, hook.engine.params.devices
            )
        notify = functools.partial(registry.joining[hook.context].notify, hook)
        _set_up(hook.engine, notify, hook.divide_by_all)
    try:
        yield
    finally:
        for hook in hooks:
            _set_up(hook.engine, lambda: None, True)
            registry.joining.pop(hook.context, None)  # type: ignore[arg-type]


def _set_up(engine: "Engine", notify: Callable[[], None], divide_by_all: bool) -> None:
    engine.notify_join = notify
    if engine.averager.reducer is not None:
        engine.averager.reducer.divide_by_all = divide_by_all


@_torch.never_compile
def _before_count(join: Join) -> None:
    for session in list(registry.joining.values()):
        if session.join is join:
            session.take_turn()


@_torch.never_compile
def _before_wrapper(ddp: Any) -> None:
    """The first joinable shares the turn of the count."""
    for session in list(registry.joining.values()):
        if any(ddp is joinable for joinable in session.joinables[1:]):
            session.follow()
            session.take_turn()


class _Session:
    """One team, for as long as it is inside one Join."""

    def __init__(self, context: CommContext, join: Join, devices: list[torch.device]) -> None:
        self.join, self._context, self._devices = join, context, devices
        self.joinables, hooks = zip(*_torch.join_members(join))
        self._first = hooks[0] if isinstance(hooks[0], FollowHook) else None
        self._follower: _Follower | None = None
        self._counted: Any = None  # the backward pass that Join last heard of
        # When another kind of joinable launches its collectives is not known.
        self._takes_turns = any(device.type != "cpu" for device in devices) and all(
            isinstance(hook, FollowHook) or isinstance(joinable, DistributedDataParallel)
            for joinable, hook in zip(self.joinables, hooks)
        )

    def take_turn(self) -> None:
        """Before the main thread launches for Join or for DDP. See Note [Turns under Join]."""
        if self._takes_turns and self._follower is None:
            self._context.control.handshake(Operation.JOIN_TURN)
        elif self._takes_turns and self._follower is not None:
            self._follower.await_turn()

    def notify(self, hook: FollowHook) -> None:
        """Without a wrapper, Join counts each backward pass, and each step of its first joinable.

        A pass is counted at whichever optimizer it reaches first, as that differs between ranks.
        """
        backward = registry.backward
        if self._first is None or (backward is None and hook is not self._first):
            return
        if backward is None or backward is not self._counted:
            self._counted = backward
            if any(w.joining for w in discovery.wrappers(self._first.engine.params.numbers)):
                raise ValueError("list the model first: Join([ddp_model, optimizer])")
            self.take_turn()
            Join.notify_join_context(self.joinables[0])

    def follow(self) -> "_Follower":
        if self._follower is None:
            members: list[Any] = list(self._context.members.values())
            for member in members:
                member.begin_following()
            self._follower = _Follower(self._context, self._devices, self._takes_turns)
        return self._follower

    def finish(self) -> None:
        if self._follower is None:
            self._context.control.handshake(Operation.JOIN_END)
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
        self._waiting: Future[Future[None]] = Future()  # the main thread, and what lets it go on
        self._streams = {d: stream_apart(d) for d in set(devices) if d.type != "cpu"}
        for device, stream in self._streams.items():
            stream.wait_stream(torch.get_device_module(device).current_stream(device))
        context.monitor.following = True
        self.future = self._worker.submit(self._follow)

    def await_turn(self) -> None:
        turn: Future[None] = Future()
        self._waiting.set_result(turn)
        concurrent.futures.wait([turn, self.future], return_when="FIRST_COMPLETED")
        if not turn.done():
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
        members: dict[int, Any] = context.members
        with context.monitor.propagating_errors("Join"):
            for device, stream in self._streams.items():
                torch.get_device_module(device).set_device(device)
                torch.get_device_module(device).set_stream(stream)
            while (
                handshake := context.control.handshake(None)
            ).operation is not Operation.JOIN_END:
                if self._takes_turns and handshake.operation is not Operation.BACKWARD:
                    context.monitor.wait(self._waiting, "Join")
                if handshake.operation is Operation.JOIN_TURN:
                    turn, self._waiting = self._waiting.result(), Future()
                    turn.set_result(None)
                elif handshake.operation is Operation.BACKWARD_END:
                    finish_rounds(context, handshake)
                elif handshake.operation is Operation.STEP:
                    members[handshake.member].stepper.follow(handshake)
                elif handshake.operation not in (Operation.BACKWARD, Operation.DDP_FORWARD):
                    raise context.monitor.fail(
                        f"{handshake.operation.value} needs every rank, but some have run out of inputs; "
                        "call it outside Join"
                    )
