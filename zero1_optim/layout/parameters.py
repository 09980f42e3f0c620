"""The user's parameters as one numbered list, and how they are laid out over the ranks.

Ranks can name a parameter to each other only by its position. But the groups are the user's to
change, without notice. So `Parameters` is a snapshot, whose `changed` costs a few list comparisons
a step, and a `Layout` ties one snapshot to a plan.
"""

import copy
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtensors import locals_of
from .options import Options
from .plan import Bucket, Piece, Plan, Spec, make_plan, part_numel, whole_plan
from .topology import Topology
from .traits import traits_of

Groups = list[dict[str, Any]]


class Partition(NamedTuple):
    """How the optimizer's class lets its parameters be divided."""

    by_elements: tuple[bool, ...]  # for each group
    orthogonalizes: bool = False  # the matrices that stay whole


def hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


_DTYPE, _PLACE = operator.attrgetter("dtype"), operator.attrgetter("device", "shape")


def listed(groups: Groups) -> list[Any]:
    """The groups' ``params``, end to end: tensors, or their numbers in a state dict."""
    return [param for group in groups for param in group["params"]]


def _fingerprint(groups: Groups) -> list[list[Any]]:
    """Cheap to take at every step. A move or a new shape changes it, as do harmless things."""
    params = listed(groups)
    tensors, features = locals_of(params), (_DTYPE, Tensor.numel, Tensor.data_ptr)
    sizes = [len(group["params"]) for group in groups]
    return [sizes, list(map(id, params)), *(list(map(f, tensors)) for f in features)]


class Parameters:
    """A snapshot of the parameter groups. A tensor that is listed twice has one number.

    With ``only``, a set of id()s, any other tensor is `left_out`: it is each rank's own.
    """

    def __init__(self, groups: Groups, only: Container[int] | None = None) -> None:
        self.groups = groups
        self.is_partial = only is not None and any(id(p) not in only for p in listed(groups))
        self.tensors: list[Tensor] = []
        self.numbers: dict[int, int] = {}  # by id(): a weak reference would forbid swap_tensors
        self.group_of: list[int] = []
        self.listed: list[int] = []  # how often: the plain optimizer steps it that many times
        self.names: list[str | None] = []
        for index, group in enumerate(groups):
            names = itertools.chain(group.get("param_names", ()), itertools.repeat(None))
            for param, name in zip(group["params"], names):
                if only is not None and id(param) not in only:
                    continue
                if self.numbers.setdefault(id(param), len(self.tensors)) == len(self.tensors):
                    self.tensors.append(param)
                    self.group_of.append(index)
                    self.listed.append(0)
                    self.names.append(name)
                self.listed[self.numbers[id(param)]] += 1
        for number, param in enumerate(self.tensors):
            self._check(number, param)
        self.locals = locals_of(self.tensors)  # for memory and gradients
        self.distributed = any(map(operator.is_not, self.locals, self.tensors))
        self.shapes = [p.shape for p in self.locals]
        self.dtypes = [p.dtype for p in self.tensors]
        self.devices = [p.device for p in self.tensors]
        self.on_cpu = all(device.type == "cpu" for device in self.devices)
        self._fingerprint = _fingerprint(self._numbered())
        self._places = list(map(_PLACE, listed(self._numbered())))

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def addresses(self) -> list[int]:
        """Where the parameters lay at the last call of `changed`."""
        return self._fingerprint[-1]

    def left_out(self) -> list[Tensor]:
        everything = listed(self.groups) if self.is_partial else ()
        return [param for param in everything if id(param) not in self.numbers]

    def without_tensors(self) -> "Parameters":
        """A copy that keeps no parameter alive."""
        other = copy.copy(self)
        likes = [torch.empty_like(param, device="meta") for param in self.locals]
        other.groups, other.tensors, other.locals = [], likes, likes
        return other

    def _numbered(self) -> Groups:
        if not self.is_partial:
            return self.groups
        return [{"params": [p for p in g["params"] if id(p) in self.numbers]} for g in self.groups]

    def changed(self) -> bool:
        """Whether a parameter has been added, replaced, moved, cast or resized since."""
        groups = self._numbered()
        now, then = _fingerprint(groups), self._fingerprint
        if now == then:
            return False
        if now[:-1] != then[:-1] or list(map(_PLACE, listed(groups))) != self._places:
            return True
        if self.distributed or len(set(now[-1])) < len(set(then[-1])):  # or two are tied by .data
            return True
        self._fingerprint = now  # only the memory is new
        return False

    def label(self, number: int) -> str:
        name = self.names[number]
        return f"parameter {number}" + (f" ({name})" if name else "")

    def trainable_bytes(self) -> int:
        pairs = zip(self.tensors, self.locals)
        return sum(local.nbytes for param, local in pairs if param.requires_grad)

    def specs(self, partition: Partition | None = None) -> list[Spec]:
        """Without a partition, all may be cut anywhere."""
        # A device goes by its order of appearance, as its index differs from rank to rank.
        devices = list(dict.fromkeys(self.devices))
        return [
            Spec(
                numel=shape.numel(),
                itemsize=p.element_size(),
                kind=f"{p.dtype} on {p.device.type} {devices.index(p.device)}",
                trainable=p.requires_grad,
                on_cpu=p.device.type == "cpu",
                group=group,
                divisible=partition is None or partition.by_elements[group],
                work=_newton_schulz_work(shape) if partition and partition.orthogonalizes else 0,
            )
            for p, shape, group in zip(self.tensors, self.shapes, self.group_of)
        ]

    def shared_memory(self) -> str | None:
        """Two parameters over the same memory would get different owners, and lose updates."""
        first: dict[tuple[torch.device, int], int] = {}
        for number, p in enumerate(self.locals):
            if self.tensors[number].requires_grad and p.numel() and not p.is_meta:
                other = first.setdefault((p.device, p.data_ptr()), number)
                if other != number:
                    return (
                        f"{self.label(other)} and {self.label(number)} are two tensors over the "
                        "same memory; tie weights by using one Parameter in both places "
                        "(b.weight = a.weight)"
                    )
        return None

    def _check(self, number: int, param: Tensor) -> None:
        if param.layout is not torch.strided or torch.nn.parameter.is_lazy(param):
            raise TypeError(
                f"{self.label(number)} is sparse or not initialised yet, so it cannot be divided; "
                "use a dense parameter, and run a lazy module once before building the optimizer"
            )


def _newton_schulz_work(shape: torch.Size) -> int:
    """The multiplications of one iteration: X Xᵀ, its square, and their sum times X."""
    if len(shape) < 2 or not shape.numel():
        return 0
    short, long = sorted((shape[0], shape.numel() // shape[0]))
    return short * short * (2 * long + short)


class Layout:
    """A plan, applied to the parameters and seen from one rank."""

    def __init__(self, params: Parameters, plan: Plan, rank: int, bucket_bytes: int = 0) -> None:
        self.params, self.plan, self.rank = params, plan, rank
        self.traits = traits_of(params.on_cpu)
        self.bucket_bytes = self.traits.bucket_bytes(bucket_bytes, plan.world_size)
        self.parts = plan.parts(rank)
        # For packed buckets: where their parameters lay at the last step, and flat views of them.
        self.flat_views: dict[int, tuple[list[int], list[Tensor]]] = {}

    @classmethod
    def make(
        cls, params: Parameters, options: Options, partition: Partition | None, topology: Topology
    ) -> "Layout":
        shards = len(topology.sharing)
        cap = options.bucket_bytes(shards, params.trainable_bytes())
        return cls(params, make_plan(params.specs(partition), shards, cap), topology.owner, cap)

    @classmethod
    def whole(cls, params: Parameters, bucket_bytes: int = 0) -> "Layout":
        return cls(params, whole_plan([shape.numel() for shape in params.shapes]), 0, bucket_bytes)

    def nbytes(self, bucket: Bucket) -> int:
        return bucket.numel * self.params.dtypes[bucket.spans[0].param].itemsize

    def device(self, bucket: Bucket) -> torch.device:
        return self.params.devices[bucket.spans[0].param]

    def waves(
        self, buckets: Iterable[Bucket], limit_bytes: float, owner_bytes: float = math.inf
    ) -> Iterator[list[Bucket]]:
        """Cuts buckets into stretches that are a single bucket, or that fit both limits.

        ``owner_bytes`` is for the buckets that any one rank owns whole.
        """
        wave: list[Bucket] = []
        owned: Counter[int | None] = Counter()
        for bucket in buckets:
            nbytes = max(self.nbytes(bucket), 1)  # with no room, even empty ones go alone
            crowded = bucket.owner is not None and owned[bucket.owner] + nbytes > owner_bytes
            if wave and (crowded or owned.total() + nbytes > limit_bytes):
                yield wave
                wave, owned = [], Counter()
            wave.append(bucket)
            owned[bucket.owner] += nbytes
        if wave:
            yield wave

    @functools.cached_property
    def owners(self) -> list[list[int]]:
        """For each parameter, the ranks that have a piece of it."""
        pieces = map(self.plan.pieces, range(len(self.params)))
        return [list(dict.fromkeys(piece.rank for piece in each)) for each in pieces]

    def part_shape(self, number: int) -> torch.Size:
        return part_shape(self.parts[number], self.params.shapes[number])


def part_shape(pieces: Sequence[Piece], shape: torch.Size) -> torch.Size:
    """A part that is the whole parameter keeps its shape; any other is flat."""
    numel = part_numel(pieces)
    return shape if numel == shape.numel() else torch.Size([numel])
