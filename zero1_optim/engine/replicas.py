"""Finds out in each step whether the ranks still are replicas, as sharding assumes.

What the host knows goes into the step's handshake: which gradients exist, the rates, and which
weights' version counters have moved. A difference there is found before anything is changed, so the
optimizer can go on as the plain one. Writes through ``.data`` and edits of gradients leave no such
trace. So each weight is compared by a fingerprint, and each plain gradient within rounding. That
costs a kernel for each large tensor in each step. On an accelerator the host does not wait for the
verdict: a later step finds it in pinned memory, too late for anything but an error.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from ..comm.control import Handshake, Operation
from ..comm.peer_channel import PeerChannel
from ..comm.transport.native import back_on
from ..gradients.step_gradients import StepGradients
from ..layout.checksum import checksums, digest
from ..layout.folding import Fingerprints, folded, word_grid
from ..layout.parameters import Parameters
from ..update.inner.inner_class import InnerClass
from . import agreement

_BITS = 1 << 16  # a parameter is flagged by its number modulo this
_PENDING = -1
_AWAITED = Operation.STEP.value
_ALIKE = "load or edit weights alike on every rank"


class Agreed(NamedTuple):
    """The digests of a step's handshake, or whether each was the same on all ranks."""

    present: int
    hyperparameters: int
    written: int
    weights: int
    gradients: int


Taken = dict[torch.device, tuple[list[int], Fingerprints]]  # with the parameters' numbers


class ReplicaCheck:
    def __init__(self, params: Parameters, channel: PeerChannel, inner_class: InnerClass) -> None:
        self._params, self._channel, self._inner_class = params, channel, inner_class
        self._versions = [-1] * len(params)
        self._written = b""  # what all ranks had written before the last step
        self._steps, self._some_whole = 0, False
        self._streams: dict[torch.device, torch.Stream] = {}  # of the last step
        self._started: list[tuple[torch.device, Callable[[], Tensor], Callable[[int], str]]] = []
        self._verdicts: deque[tuple[Tensor, Callable[[int], str]]] = deque()
        self._unmeasured: set[int] = set()  # the weights that this step has yet to take in
        self._taken: Taken = {}
        self._grids: tuple[object, list[Tensor]] = None, []  # CPU views, with what they are of

    def measure(self, numbers: Iterable[int]) -> None:
        """Before some parameters are updated. All but the first hide behind the all-gather."""
        if due := sorted(self._unmeasured.intersection(numbers)):
            self._unmeasured.difference_update(due)
            self._take(zip(due, self._weight_grids(due)), self._taken)

    def note_step(self) -> None:
        taken, self._taken, self._unmeasured = self._taken, {}, set()
        for device in taken:
            self._started.append((device, *self._compare_on(device, taken, [])))
        self._versions = list(map(_torch.memory.version, self._params.tensors))
        self._steps += 1

    def forget_views(self) -> None:
        self._grids = None, []

    def collect(self) -> None:
        """Sends the last step's verdicts to the host. Sooner, they would wait for an all-gather."""
        while self._started:
            device, judge, describe = self._started.pop(0)
            with back_on(self._streams.get(device)):  # a backward pass may be on another
                verdict = torch.full((), _PENDING, device="cpu", pin_memory=device.type != "cpu")
                self._verdicts.append((verdict.copy_(judge(), non_blocking=True), describe))

    def check_earlier_steps(self, wait: bool = False) -> None:
        while self._verdicts:
            if (position := int(self._verdicts[0][0])) == _PENDING:
                if not wait:
                    return
                self._channel.monitor.check()
                time.sleep(0.001)
                continue
            _, describe = self._verdicts.popleft()
            if position:
                raise self._channel.monitor.fail(
                    f"{describe(position - 1)}. That was found only after the step, which has "
                    "mixed the ranks' values; restart from a checkpoint"
                )

    # Before the handshake.

    def digests(self, gradients: StepGradients) -> tuple[Agreed, bytes]:
        """The digests, and a bit for each parameter that has been written since the last step."""
        params, written = self._params, b""
        if (versions := list(map(_torch.memory.version, params.tensors))) != self._versions:
            pairs = enumerate(zip(versions, self._versions))
            bits = sum({1 << number % _BITS for number, (now, then) in pairs if now != then})
            written = bits.to_bytes(-(-bits.bit_length() // 8), "little")
        factors = gradients.factors
        distinct = dict(zip(map(id, factors.values()), factors.values()))
        listed = (distinct if len(distinct) == 1 else factors).values()
        edits = [[*gradients.wholes], ["" if isinstance(f, Tensor) else f for f in listed]]
        edits.append([sum(isinstance(factor, Tensor) for factor in distinct.values())])
        weights = 0
        if params.on_cpu:
            weights = _digest_of(self._take_weights(gradients.stepping))
            plain = [(n, t) for n, grad in gradients.wholes.items() for t in _contents(grad)]
            edits.append([_digest_of(self._take(((n, word_grid(t)) for n, t in plain), {}))])
        groups = agreement.show_hyperparameters(params, self._inner_class)
        present, rates = bytes(gradients.stepping), [sorted(group.items()) for group in groups]
        return Agreed(*map(digest, (present, rates, written, weights, edits))), written

    def flagged(self, flags: bytes) -> list[int]:
        bits = int.from_bytes(flags, "little")
        return [number for number in range(len(self._params)) if bits >> number % _BITS & 1]

    # After it. Every rank takes the same branches, as they follow from the handshake.

    def difference(
        self, handshake: Handshake, gradients: StepGradients, unaveraged: bool, whole: bool
    ) -> str | None:
        """What differs between the ranks, with a remedy."""
        channel, params, agreed = self._channel, self._params, Agreed(*handshake.agreed)
        # A rank that has fetched a gradient rounds its norm and its scaling otherwise.
        self._some_whole = whole
        if unaveraged and not (agreed.present and not self._compare(gradients, agreed, True)):
            return (
                "step() was called with gradients that no backward pass has averaged, as under "
                "no_sync() or through model.module, so each rank takes a step of its own; average "
                "the last backward pass before each step"
            )
        if not agreed.present:
            return agreement.gradient_difference(channel, params, gradients.stepping)
        if not agreed.hyperparameters:
            return agreement.hyperparameter_difference(channel, params, self._inner_class)
        # A loop that clamps its weights at every step is not made to wait each time.
        habit = agreed.written and handshake.payload == self._written
        self._written = handshake.payload if self._steps else b""
        if not agreed.weights or (handshake.payload and not habit):
            numbers = self.flagged(handshake.payload) if agreed.weights else range(len(params))
            if difference := self._compare_weights(list(numbers)):
                return difference
        if params.on_cpu and agreed.gradients:
            return None
        return self._compare(gradients, agreed, wait=False)

    def _compare_weights(self, numbers: list[int]) -> str | None:
        mine = checksums([self._params.locals[number] for number in numbers])
        if self._channel.all_equal(mine, _AWAITED):
            return None
        first, *others = self._channel.all_gather(mine, _AWAITED)
        rank, theirs = next(pair for pair in enumerate(others, 1) if pair[1] != first)
        number = next(n for n, one, other in zip(numbers, first, theirs) if one != other)
        name = self._channel.name
        return (
            f"{self._params.label(number)} holds other values on {name([rank])} than on "
            f"{name([0])}; {_ALIKE}"
        )

    def _compare(self, gradients: StepGradients, agreed: Agreed, wait: bool) -> str | None:
        """Compares the gradients within rounding, and on an accelerator the weights."""
        params, found = self._params, None
        rows = self._rows(gradients, by_norm=wait or not agreed.gradients, alike=agreed.gradients)
        stepping = [] if wait or params.on_cpu else gradients.stepping
        waits = wait or params.on_cpu or not self._steps
        taken = self._take_weights(stepping) if waits and stepping else {}
        if not waits:
            self._unmeasured = set(itertools.compress(itertools.count(), stepping))
        for device in dict.fromkeys(params.devices):
            rough = [pair for pair in rows if params.devices[pair[0]] == device]
            if device in taken or rough:
                judge, describe = self._compare_on(device, taken, rough)
                if not waits:
                    self._started.append((device, judge, describe))
                elif position := int(judge()):
                    found = describe(position - 1)
        problem = self._channel.first_problem(found, _AWAITED) if waits else None
        return problem[1] if problem else None

    def _rows(
        self, gradients: StepGradients, by_norm: bool, alike: int
    ) -> list[tuple[int, Tensor]]:
        """What to compare within rounding. ``alike`` says that the same gradients are plain."""
        params, factors = self._params, gradients.factors
        rows = list(gradients.wholes.items()) if alike else self._plain_anywhere(gradients)
        if by_norm:
            for number in sorted(factors.keys() - dict(rows).keys()):
                grad, factor = params.locals[number].grad, factors[number]
                assert grad is not None
                wide = torch.promote_types(grad.dtype, torch.float64)
                sign = 1 - 2 * (factor is not None and factor < 0)
                rows.append(
                    (number, torch.linalg.vector_norm(grad, dtype=wide) * sign + _floor(grad))
                )
        else:
            rows += {id(f): (n, f) for n, f in factors.items() if isinstance(f, Tensor)}.values()
        for number in {group: n for n, group in enumerate(params.group_of)}.values():
            if isinstance(rate := params.groups[params.group_of[number]].get("lr"), Tensor):
                rows += [(number, rate)] * (rate.device == params.devices[number])
        return rows

    def _plain_anywhere(self, gradients: StepGradients) -> list[tuple[int, Tensor]]:
        """What one rank has made plain it may have edited, so the others read that too."""
        params, rows = self._params, []
        mine = (number in gradients.wholes for number in range(len(params)))
        for number in itertools.compress(itertools.count(), self._channel.anywhere(mine, _AWAITED)):
            grad = params.locals[number].grad
            assert grad is not None
            grad = gradients.wholes[number] if number in gradients.wholes else grad.clone()
            rows.append((number, folded([grad]) + _floor(grad)))
        self._channel.barrier(_AWAITED)  # the update may write to the shards
        return rows

    def _compare_on(
        self, device: torch.device, taken: Taken, rough: list[tuple[int, Tensor]]
    ) -> tuple[Callable[[], Tensor], Callable[[int], str]]:
        """What gives 1 + the first position that differs, or 0, and what describes a position."""
        params = self._params
        if device.type != "cpu":
            self._streams[device] = torch.accelerator.current_stream(device)
        ranks = torch.ones(1, dtype=torch.float32, device=device)
        weights, fingerprints = taken.get(device, ([], None))
        exact = fingerprints.result().view(torch.uint8).float() if fingerprints else ranks[:0]
        table = folded([values for _, values in rough]) if rough else ranks[:0]
        mine, count, shape = torch.cat([exact, table.view(-1), ranks]), len(exact), table.shape
        summed = self._channel.on(device).start_total(mine.clone())
        dtypes = {params.dtypes[number] for number, _ in rough}
        coarse = max([1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
        rounding = coarse if self._some_whole else 1e-5  # off the mean of all ranks

        @torch.no_grad()
        def judge() -> Tensor:
            total = summed()
            gaps = (mine * total[-1] - total).abs()
            differing = [gaps.new_zeros(1, dtype=torch.bool), gaps[:count] > 0]
            if shape.numel():
                scales = total[count:-1].view(shape).abs().amax(1)
                differing.append(gaps[count:-1].view(shape).amax(1) > rounding * scales)
            return torch.cat(differing).byte().argmax()

        others = [number for number, _ in rough]

        def describe(position: int) -> str:
            if position < count:
                label = params.label(weights[position // torch.int64.itemsize])
                return f"{label} was written differently on different ranks; {_ALIKE}"
            return (
                f"the gradient or the rate of {params.label(others[position - count])} differs "
                "between the ranks at step(); clip only gradients that have been averaged, and "
                "edit them alike on every rank"
            )

        return judge, describe

    def _take_weights(self, stepping: list[bool]) -> Taken:
        numbers = list(itertools.compress(itertools.count(), stepping))
        return self._take(zip(numbers, self._weight_grids(numbers)), {})

    def _take(self, grids: Iterable[tuple[int, Tensor]], taken: Taken) -> Taken:
        devices = self._params.devices
        pairs = (pair for pair in grids if pair[1].numel())
        for device, run in itertools.groupby(pairs, lambda pair: devices[pair[0]]):
            known, fingerprints = taken.setdefault(device, ([], Fingerprints()))
            numbers, here = zip(*run)
            known += numbers
            fingerprints.add(here)
        return taken

    def _weight_grids(self, numbers: list[int]) -> list[Tensor]:
        params = self._params
        key = params.on_cpu and (params.addresses, list(map(Tensor.stride, params.locals)), numbers)
        if self._grids[0] == key:
            return self._grids[1]
        tensors = [params.locals[number].data for number in numbers]
        grids = list(map(word_grid, tensors))
        # Kept views would pin an accelerator's memory after the model has been moved.
        if params.on_cpu and all(map(_torch.memory.share_memory, grids, tensors)):
            self._grids = key, grids
        return grids


def _digest_of(taken: Taken) -> int:
    return digest([fingerprints.result().tolist() for _, fingerprints in taken.values()])


def _floor(grad: Tensor) -> float:
    """Added to a norm, it hides what underflows in the elements or in their squares."""
    info = torch.finfo(grad.dtype)
    return 1e3 * grad.numel() ** 0.5 * max(info.tiny * info.eps, 1e-19)


def _contents(grad: Tensor) -> list[Tensor]:
    return [(whole := grad.coalesce()).values(), whole.indices()] if grad.is_sparse else [grad]
