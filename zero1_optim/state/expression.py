"""The value of a state tensor that the loop has edited, as operations still to be done.

Each element of a result depends on the same element of the state alone. So an expression can be
evaluated on the whole tensor, for a rank that reads it, or on a part, for the rank that owns that.
Expressions never change once they are made.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._stand_in import leaves, replaced
from ..layout.checksum import checksum, digest

Address = tuple[int, Any, int]  # a parameter's id(), a key of its entry, a tensor in that value
MAX_FETCHED = 48  # tensors whose addresses are sure to fit one request


class Source(Protocol):
    """The parts of one optimizer's state."""

    dependents: Any  # a weak set of whatever has an expression over them

    def fetch(self, leaves: list["Leaf"], keep: bool) -> list[Tensor]: ...

    def own(self, leaf: "Leaf", ranges: list[tuple[int, int]]) -> Tensor | None: ...

    def park(self, leaf: "Leaf") -> None: ...

    def name(self, leaf: "Leaf") -> Any: ...


class Window(NamedTuple):
    """Where a tensor lies in its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> "Window":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def on(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)

    def empty(self, dtype: torch.dtype, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=dtype, device=device)


class Expression:
    leaves: tuple["Leaf", ...] = ()
    depth = 0
    uniform = True  # whether it treats all elements alike, wherever they are

    def signature(self) -> Any:
        """Equal on ranks that have made the same edits."""
        raise NotImplementedError


class Leaf(Expression):
    """A tensor of the state, as its owners hold it."""

    def __init__(
        self, source: Source, address: Address, shape: torch.Size, dtype: torch.dtype, lease: Any
    ) -> None:
        self.source, self.address, self.shape, self.dtype = source, address, shape, dtype
        self._lease = lease  # keeps the owners serving, after their optimizer has gone

    @property
    def leaves(self) -> tuple["Leaf", ...]:  # type: ignore[override]
        return (self,)

    def signature(self) -> Any:
        return self.source.name(self)


class Blank(Expression):
    """A tensor that is about to be overwritten, and so need not be fetched."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype = shape, dtype

    def signature(self) -> Any:
        return str(self.dtype)


class Gone(Expression):
    """A tensor that the class has dropped from inside a list or an object."""

    def signature(self) -> Any:
        return None


class Constant(Expression):
    """A tensor that nothing else holds."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.uniform = tensor, tensor.dim() == 0

    def on(self, device: torch.device) -> Tensor:
        return self.tensor.to(device)

    def signature(self) -> Any:
        return list(self.tensor.shape), int(checksum(self.tensor))


class _Mask(Constant):
    """Zeros and ones, in a bit each: as floats, the masks of a model are as large as its state."""

    def __init__(self, mask: Tensor, dtype: torch.dtype) -> None:
        flat = mask.reshape(-1).to(torch.uint8)
        rows = torch.cat([flat, flat.new_zeros(-len(flat) % 8)]).view(-1, 8)
        super().__init__(rows.mul_(_bits(mask.device)).sum(1, dtype=torch.uint8))
        self._shape, self._dtype = mask.shape, dtype

    def on(self, device: torch.device) -> Tensor:
        flat = (self.tensor.to(device).unsqueeze(1) & _bits(device)).ne(0).view(-1)
        return flat[: self._shape.numel()].view(self._shape).to(self._dtype)


def _bits(device: torch.device) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=device)


def operand(tensor: Tensor) -> Constant:
    """A copy of an edit's argument, which the loop may change afterwards.

    It must be whole, for a read before the next step. So it is kept off the accelerator, or small.
    """
    tensor = tensor.detach()
    if not tensor.dim():
        return Constant(tensor.clone())
    if ((ones := tensor == 1) | (tensor == 0)).all():
        return _Mask(ones, tensor.dtype)
    return Constant(tensor.to("cpu", copy=True))


class Call(Expression):
    """An operator over expressions and scalars. An in-place one works on a copy of its first.

    With a ``window``, it sees that much of each state tensor, when those have the ``layout``.
    """

    def __init__(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        in_place: bool = False,
        window: Window | None = None,
        layout: Window | None = None,
    ) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs
        self._in_place, self._window, self._layout = in_place, window, layout
        inputs = [a for a in leaves([args, [*kwargs.values()]]) if isinstance(a, Expression)]
        self.leaves = tuple(dict.fromkeys(leaf for each in inputs for leaf in each.leaves))
        self.depth = 1 + max(each.depth for each in inputs)
        self.uniform = layout is None and all(each.uniform for each in inputs)

    def run(self, value_of: Callable[[Expression], Tensor]) -> Tensor:
        window, layout = self._window, self._layout

        def copy(tensor: Tensor) -> Tensor:
            if layout is None:
                return tensor.clone()
            return layout.empty(tensor.dtype, tensor.device).copy_(tensor)

        def given(item: Any) -> Any:
            if not isinstance(item, Expression):
                return item
            windowed = window is not None and not isinstance(item, Constant)
            return window.on(copy(value_of(item))) if window and windowed else value_of(item)

        rest, kwargs = replaced(self._args[1:], given), replaced(self._kwargs, given)
        if not self._in_place:
            return self._func(given(self._args[0]), *rest, **kwargs)
        result = copy(value_of(self._args[0]))
        self._func(window.on(result) if window else result, *rest, **kwargs)
        return result

    def signature(self) -> Any:
        def shown(item: Any) -> Any:
            return item.signature() if isinstance(item, Expression) else item

        if "_signature" not in vars(self):  # else shared inputs would take exponential time
            arguments = replaced([self._args, self._kwargs], shown)
            self._signature = digest([str(self._func), arguments, self._window])
        return self._signature


def evaluate(
    expression: Expression,
    read: Callable[[Leaf], Tensor],
    device: torch.device,
    shape: torch.Size | None = None,
) -> Tensor:
    """A `Call` gives a new tensor. ``shape`` is that of what ``read`` gives, if it gives parts."""
    return _Evaluation(read, device, shape).value_of(expression)


class _Evaluation:
    def __init__(
        self, read: Callable[[Leaf], Tensor], device: torch.device, shape: torch.Size | None
    ) -> None:
        self._read, self._device, self._shape = read, device, shape
        self._values: dict[Expression, Tensor] = {}

    def value_of(self, expression: Expression) -> Tensor:
        if expression not in self._values:
            self._values[expression] = self._compute(expression)
        return self._values[expression]

    def _compute(self, expression: Expression) -> Tensor:
        if isinstance(expression, Leaf):
            return self._read(expression).to(self._device)
        if isinstance(expression, Constant):
            return expression.on(self._device)
        if isinstance(expression, Blank):
            shape = expression.shape if self._shape is None else self._shape
            zero = torch.zeros((), dtype=expression.dtype, device=self._device)
            return zero.expand(shape)
        if not isinstance(expression, Call):
            raise RuntimeError(
                "this tensor is no longer part of the optimizer's state, and its owner has freed "
                "it; clone() it before step() to keep its value"
            )
        return expression.run(self.value_of)
