"""Finds out in each step whether the ranks still are replicas, as sharding assumes.

What the host knows goes into the step's handshake: which gradients exist, the rates, and which
weights' version counters have moved. A difference there is found before anything is changed, so the
optimizer can go on as the plain one. Writes through ``.data`` and edits of gradients leave no such
trace. So each weight, and each gradient that the loop has written, is compared by a sample and by
sums over all of it. That costs a kernel for each weight in each step. On an accelerator the host
does not wait for the verdict: a later step finds it in pinned memory, too late for anything but an
error.
"""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import _torch
from ..comm.control import Handshake, Operation
from ..comm.peer_channel import PeerChannel
from ..comm.transport.native import back_on
from ..gradients.step_gradients import StepGradients
from ..layout.checksum import checksums, digest, folded, joined_bytes, sample, words
from ..layout.parameters import Parameters
from ..update.inner.inner_class import InnerClass
from . import agreement

_BITS = 1 << 16  # a parameter is flagged by its number modulo this
_PENDING = -1
_MOST_FOLDED = 8  # gradients in a step. Each takes ten kernels, so more of them take turns
_KEPT_STEPS = 16  # for which the CPU keeps its views of the samples
_AWAITED = Operation.STEP.value
_ALIKE = "load or edit weights alike on every rank"


class Agreed(NamedTuple):
    """The digests of a step's handshake, or whether each was the same on all ranks."""

    present: int
    hyperparameters: int
    written: int
    weights: int
    gradients: int


class ReplicaCheck:
    def __init__(self, params: Parameters, channel: PeerChannel, inner_class: InnerClass) -> None:
        self._params, self._channel, self._inner_class = params, channel, inner_class
        self._versions = [-1] * len(params)
        self._written = b""  # what all ranks had written before the last step
        self._steps, self._some_whole = 0, False
        self._streams: dict[torch.device, torch.Stream] = {}  # of the last step
        self._started: list[tuple[torch.device, Callable[[], Tensor], Callable[[int], str]]] = []
        self._verdicts: deque[tuple[Tensor, Callable[[int], str]]] = deque()
        self._unmeasured: set[int] = set()  # the parameters whose sum this step has yet to take
        self._sums: list[tuple[int, Tensor]] = []
        # On the CPU, views of the weights are kept, each list with what it is valid for.
        self._views: tuple[object, list[Tensor]] = None, []
        self._words: tuple[object, list[Tensor]] = None, []

    def measure(self, numbers: Iterable[int]) -> None:
        """Before some parameters are updated. All but the first hide behind the all-gather."""
        if due := sorted(self._unmeasured.intersection(numbers)):
            self._unmeasured.difference_update(due)
            self._sums += self._weight_sums(due)

    def note_step(self) -> None:
        sums, self._sums, self._unmeasured = self._sums, [], set()
        for device in dict.fromkeys(self._params.devices) if sums else ():
            if here := [pair for pair in sums if self._params.devices[pair[0]] == device]:
                self._started.append((device, *self._compare_on(device, here, [])))
        self._versions = list(map(_torch.memory.version, self._params.tensors))
        self._steps += 1

    def forget_views(self) -> None:
        self._views = self._words = None, []

    def collect(self) -> None:
        """Sends the last step's verdicts to the host. Sooner, they would wait for an all-gather."""
        while self._started:
            device, judge, describe = self._started.pop(0)
            with back_on(self._streams.get(device)):  # a backward pass may be on another
                verdict = torch.full((), _PENDING, device="cpu", pin_memory=device.type != "cpu")
                self._verdicts.append((verdict.copy_(judge(), non_blocking=True), describe))

    def check_earlier_steps(self) -> None:
        while self._verdicts and (position := int(self._verdicts[0][0])) != _PENDING:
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
            weights = digest(
                _raw([values for _, values in self._weight_marks(gradients.stepping, True)])
            )
            edits.append([digest(_raw([marks for _, marks in self._marks(gradients.wholes)]))])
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
        """Compares the gradients within rounding, and on an accelerator the weights' samples."""
        params, found = self._params, None
        rows = self._rows(gradients, by_norm=wait or not agreed.gradients, alike=agreed.gradients)
        stepping = [] if wait or params.on_cpu else gradients.stepping
        waits = wait or params.on_cpu or not self._steps
        weights = self._weight_marks(stepping, with_sums=waits)
        if not waits:
            self._unmeasured = set(itertools.compress(itertools.count(), stepping))
        for device in dict.fromkeys(params.devices):
            exact = [pair for pair in weights if params.devices[pair[0]] == device]
            rough = [pair for pair in rows if params.devices[pair[0]] == device]
            if exact or rough:
                judge, describe = self._compare_on(device, exact, rough)
                if not waits:
                    self._started.append((device, judge, describe))
                elif position := int(judge()):
                    found = describe(position - 1)
        problem = self._channel.first_problem(found, _AWAITED) if waits else None
        return problem[1] if problem else None

    def _rows(
        self, gradients: StepGradients, by_norm: bool, alike: int
    ) -> list[tuple[int, Tensor]]:
        """A few numbers for each gradient. ``alike`` says that all ranks have the same whole."""
        params = self._params
        rows = self._marks(gradients.wholes) if alike else self._marks_of_any_whole(gradients)
        if alike:
            factors = {id(f): (n, f) for n, f in gradients.factors.items() if isinstance(f, Tensor)}
            rows += factors.values()
        if by_norm:
            numbers = list(itertools.compress(itertools.count(), gradients.stepping))
            grads = [_dense(params.locals[number].grad) for number in numbers]
            for number, grad in zip(numbers, grads):
                wide = torch.promote_types(grad.dtype, torch.float64)
                rows.append((number, torch.linalg.vector_norm(grad, dtype=wide) + _floor(grad)))
        for number in {group: n for n, group in enumerate(params.group_of)}.values():
            if isinstance(rate := params.groups[params.group_of[number]].get("lr"), Tensor):
                rows += [(number, rate)] * (rate.device == params.devices[number])
        return rows

    def _marks_of_any_whole(self, gradients: StepGradients) -> list[tuple[int, Tensor]]:
        """What one rank has made whole it may have edited, so the others read that too."""
        params = self._params
        mine = (number in gradients.wholes for number in range(len(params)))
        numbers = itertools.compress(itertools.count(), self._channel.anywhere(mine, _AWAITED))
        grads = {n: _dense(params.locals[n].grad) for n in self._in_turn(list(numbers))}
        read = {n: grad if n in gradients.wholes else grad.clone() for n, grad in grads.items()}
        self._channel.barrier(_AWAITED)  # the update may write to the shards
        return [(number, marks + _floor(read[number])) for number, marks in self._marks(read)]

    def _marks(self, grads: dict[int, Tensor]) -> list[tuple[int, Tensor]]:
        """A sample sees a small edit of all elements, and folding sees the edit of a few."""
        samples = [(number, sample(_dense(grad))) for number, grad in grads.items()]
        return samples + [(n, folded(_dense(grads[n]))) for n in self._in_turn(list(grads))]

    def _in_turn(self, numbers: list[int]) -> list[int]:
        turns = -(-len(numbers) // _MOST_FOLDED) or 1
        return numbers[self._steps % turns :: turns]

    def _compare_on(
        self, device: torch.device, exact: list[tuple[int, Tensor]], rough: list[tuple[int, Tensor]]
    ) -> tuple[Callable[[], Tensor], Callable[[int], str]]:
        """What gives 1 + the first position that differs, or 0, and what describes a position."""
        params = self._params
        if device.type != "cpu":
            self._streams[device] = torch.accelerator.current_stream(device)
        exact = sorted(exact, key=lambda pair: str(pair[1].dtype))
        ends = list(itertools.accumulate(values.nbytes for _, values in exact))
        count, blocks = (
            ends[-1] if ends else 0,
            [joined_bytes([v for _, v in exact], device).float()],
        )
        rows = [values.detach().real.reshape(-1).float() for _, values in rough]
        table = pad_sequence(rows, batch_first=True) if rows else blocks[0].new_empty(0, 0)
        # The last counts the ranks.
        mine, shape = torch.cat([*blocks, table.view(-1), blocks[0].new_ones(1)]), table.shape
        summed = self._channel.on(device).start_total(mine.clone())
        dtypes = {params.dtypes[number] for number, _ in rough}
        coarse = max([1e-3, *(4 * torch.finfo(dtype).eps for dtype in dtypes)])
        rounding = coarse if self._some_whole else 1e-5

        @torch.no_grad()
        def judge() -> Tensor:
            total = summed()
            gaps = (mine * total[-1] - total).abs()
            differing = [gaps.new_zeros(1, dtype=torch.bool), gaps[:count] > 0]
            if shape.numel():
                scales = total[count:-1].view(shape).abs().amax(1)
                differing.append(gaps[count:-1].view(shape).amax(1) > rounding * scales)
            return torch.cat(differing).byte().argmax()

        weights, others = [number for number, _ in exact], [number for number, _ in rough]

        def describe(position: int) -> str:
            if position < count:
                label = params.label(weights[bisect.bisect_right(ends, position)])
                return f"{label} was written differently on different ranks; {_ALIKE}"
            return (
                f"the gradient or the rate of {params.label(others[position - count])} differs "
                "between the ranks at step(); clip only gradients that have been averaged, and "
                "edit them alike on every rank"
            )

        return judge, describe

    def _weight_marks(self, stepping: list[bool], with_sums: bool) -> list[tuple[int, Tensor]]:
        """A sum notices the edit of one bit, and a sample a change of the order."""
        numbers = list(itertools.compress(itertools.count(), stepping))
        marks = list(zip(numbers, self._weight_samples(stepping)))
        return marks + self._weight_sums(numbers) if with_sums else marks

    def _weight_sums(self, numbers: list[int]) -> list[tuple[int, Tensor]]:
        params = self._params
        if params.on_cpu and self._words[0] == (params.addresses, numbers):
            views = self._words[1]
        else:
            tensors = [params.locals[number].data for number in numbers]
            views = list(map(words, tensors))
            if params.on_cpu and all(map(_torch.memory.share_memory, views, tensors)):
                self._words = (params.addresses, numbers), views
        return [(n, view.sum(0, True, dtype=view.dtype)) for n, view in zip(numbers, views)]

    def _weight_samples(self, stepping: list[bool]) -> list[Tensor]:
        """Their places move, so that a habit of writing a few elements is found in time."""
        params = self._params
        chosen = itertools.compress(params.locals, stepping)
        if not params.on_cpu:  # kept views would pin its memory after the model has been moved
            return [sample(param, self._steps) for param in chosen]
        key = params.addresses, stepping, self._steps // _KEPT_STEPS
        if self._views[0] != key:
            tensors = [param.data for param in chosen]
            views = [sample(tensor, key[-1]) for tensor in tensors]
            self._views = key if all(map(Tensor.is_contiguous, tensors)) else None, views
        return self._views[1]


def _floor(grad: Tensor) -> float:
    """Added to a norm, it hides what underflows in the elements or in their squares."""
    info = torch.finfo(grad.dtype)
    return 1e3 * grad.numel() ** 0.5 * max(info.tiny * info.eps, 1e-19)


def _dense(grad: Tensor | None) -> Tensor:
    assert grad is not None
    return grad.coalesce().values() if grad.is_sparse else grad


def _raw(samples: list[Tensor]) -> bytes:
    return joined_bytes(samples, torch.device("cpu")).numpy().tobytes()
