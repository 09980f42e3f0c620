"""A tensor of ``optimizer.state``: it has the whole shape, and the data is on its owners.

No operation on it is a collective. Views, moves and elementwise operations only extend an
expression. A read fetches the tensor for that moment. Any other write makes it whole on this rank,
until the next joint operation. See Note [Parts and views].
"""

import copy
import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._stand_in import RAW_METHODS, READING_METHODS, StandIn, enable, leaves, replaced
from .expression import (
    MAX_FETCHED,
    Blank,
    Call,
    Constant,
    Expression,
    Leaf,
    Window,
    evaluate,
    operand,
)

aten = torch.ops.aten
HOST = torch.device("cpu")
LOCK = threading.RLock()  # a thread may save a state dict beside training

_SMALL_NUMEL = 1 << 18
_DEEPEST = 24  # a longer expression is evaluated, as a running sum would grow without end
# In place, and each element depends on its own old value alone, though torch does not tag them so.
_BY_POSITION = {aten.index_put_, aten.index_fill_, aten.index_copy_, aten.index_add_, aten.scatter_}
_BY_ELEMENT = {aten.zero_, aten.fill_, aten.copy_, aten.masked_fill_}
_OVERWRITES = {aten.zero_, aten.fill_, aten.copy_}
_FOREACH = {getattr(aten, f"_foreach_{n}_"): f"{n}_" for n in ("zero", "mul", "div", "copy")}
# These change a tensor's shape or memory in place, which the dispatcher cannot do to a stand-in.
_RESHAPING = (
    *("resize_", "resize_as_", "set_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_"),
    *("share_memory_", "pin_memory", "requires_grad_"),
)


class Cell:
    """What a stand-in and its views have in the place of a storage."""

    def __init__(
        self, value: Expression | Tensor, layout: Window, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layout, self.dtype, self.device = layout, dtype, device
        self.stand_ins: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.set(value)

    def set(self, value: Expression | Tensor) -> None:
        self.value = value
        for leaf in self.leaves:
            leaf.source.dependents.add(self)

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return () if isinstance(self.value, Tensor) else self.value.leaves

    def read(self, device: torch.device, own: bool = False) -> Tensor:
        """The whole value. Unless it is to be the caller's ``own``, it must not be written."""
        value = self.value
        if isinstance(value, Tensor):
            whole, shared = value, True
        else:
            shared = isinstance(value, Constant) or not (own or isinstance(value, Call))
            whole = evaluate(value, lambda leaf: leaf.source.fetch([leaf], not own)[0], device)
        return self.laid_out(whole, device, own and shared)

    def laid_out(self, whole: Tensor, device: torch.device, copy: bool = False) -> Tensor:
        if not copy and whole.device == device and whole.stride() == self.layout.strides:
            return whole
        return self.layout.empty(self.dtype, device).copy_(whole)

    def make_whole(self) -> Tensor:
        if not isinstance(self.value, Tensor):
            self.value = self.read(self.device, own=True)
        return self.value

    def dissolve(self, even: Tensor | None = None) -> None:
        """Turns its stand-ins into plain tensors. Not for use inside the dispatcher.

        A state dict's stay as they are, so that they can get values of their own later.
        """
        whole = self.make_whole()
        for tensor in list(self.stand_ins.values()):
            if tensor is even or not tensor.is_lent:
                become(tensor, Window.of(tensor).on(whole).detach())

    def detach(self) -> None:
        """Keeps the value, as the parts that it depends on are about to change."""
        # A copy of all the state would not fit on the device.
        if isinstance(self.value, Leaf) and self.device != HOST:
            self.value = Constant(self.read(HOST, own=True))
        else:
            self.dissolve()


def read_all(cells: list[Cell], device: torch.device | None = None) -> Iterator[Tensor]:
    """Each cell's whole value, as the caller's own. Small ones are fetched together."""
    waiting: list[tuple[Cell, Leaf]] = []

    def fetched() -> Iterator[Tensor]:
        if waiting:
            wholes = waiting[0][1].source.fetch([leaf for _, leaf in waiting], keep=False)
            for (cell, _), whole in zip(waiting, wholes):
                yield cell.laid_out(whole, device or cell.device)
            waiting.clear()

    for cell in cells:
        leaf = cell.value
        if not isinstance(leaf, Leaf) or leaf.shape.numel() > _SMALL_NUMEL:
            yield from fetched()
            yield cell.read(device or cell.device, own=True)
        else:
            if waiting and (waiting[0][1].source is not leaf.source or len(waiting) == MAX_FETCHED):
                yield from fetched()
            waiting.append((cell, leaf))
    yield from fetched()


class ShardedState(StandIn):
    cell: Cell
    lent: Any  # for a tensor of a state dict, the weak dict that lists them all

    @classmethod
    @_torch.compiler.never_compile_callback
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        others = [kind for kind in types if kind is not cls]
        if any(
            issubclass(kind, StandIn) or _torch.dtensors.is_dtensor_class(kind) for kind in others
        ):
            return NotImplemented  # which comes back here with plain tensors
        kwargs = kwargs or {}
        with LOCK, torch.inference_mode(False), torch.no_grad():
            result = NotImplemented if others else _without_data(func, args, kwargs)
        return _with_data(func, args, kwargs) if result is NotImplemented else result

    @property
    def is_entire(self) -> bool:
        return Window.of(self) == self.cell.layout

    @property
    def is_lent(self) -> bool:
        return self.lent is not None

    def plain(self) -> Tensor:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            return Window.of(self).on(self.cell.make_whole())

    def read(self, device: torch.device | None = None, own: bool = False) -> Tensor:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            whole = self.cell.read(device or self.device, own)
            return whole if self.is_entire else Window.of(self).on(whole)

    def dissolved(self) -> Tensor:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            if type(self) is ShardedState:
                self.cell.dissolve(even=self)
        return self

    def memory(self) -> Tensor:
        return self.plain() if self.is_lent else self.dissolved()

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    @_torch.compiler.never_compile
    def data(self, tensor: Tensor) -> None:
        with LOCK, torch.inference_mode(False):
            if self.is_lent:  # as in torch, it is the optimizer's own tensor that is assigned to
                for other in [t for t in self.cell.stand_ins.values() if t is not self]:
                    if not other.is_lent and Window.of(other) == Window.of(self):
                        become(other, tensor.detach())
            become(self, alias(tensor, self.lent) if self.is_lent else tensor.detach())

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, on: bool) -> None:
        if on:
            self.requires_grad_()

    @_torch.compiler.never_compile
    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if id(self) not in memo:
            whole = self.read(HOST if self.is_lent else None, own=True)
            memo[id(self)] = whole if self.is_entire else copy.deepcopy(whole)
        return memo[id(self)]

    @_torch.compiler.never_compile
    def __reduce_ex__(self, protocol: Any) -> Any:
        """torch.save keeps every tensor until the file is written, so they go by the host."""
        whole = self.read(HOST, own=True)
        if self.is_lent or self.device == HOST:
            return whole.__reduce_ex__(protocol)
        return _torch.subclasses.rebuild_on_device, (whole, self.dtype, str(self.device), False)


ShardedState.forward([*RAW_METHODS, "untyped_storage"], ShardedState.memory)
ShardedState.forward(_RESHAPING, ShardedState.dissolved)
ShardedState.forward(READING_METHODS, ShardedState.read)


@_torch.compiler.only_inline
def _before_new_parameter(data: Any) -> None:
    if type(data) is ShardedState:
        data.dissolved()


@functools.cache
def _install() -> None:
    enable(ShardedState)
    _torch.subclasses.before_new_parameter(_before_new_parameter)


def stand_in(cell: Cell, window: Window | None = None, lent: Any = None) -> Any:
    _install()
    window = window or cell.layout
    tensor = _torch.subclasses.make_wrapper_subclass(
        ShardedState, *window[:2], window.offset, dtype=cell.dtype, device=cell.device
    )
    _torch.subclasses.forbid_data_pointer(tensor)  # else C++ would get a null pointer
    tensor.cell, tensor.lent = cell, lent
    _enrol(tensor)
    return tensor


def alias(tensor: Tensor, lent: Any) -> Any:
    """A stand-in through which a tensor, of either kind, is read and written."""
    if type(tensor) is ShardedState:
        return stand_in(tensor.cell, Window.of(tensor), lent)
    layout = Window.of(tensor)._replace(offset=0)
    return stand_in(Cell(tensor.detach(), layout, tensor.dtype, tensor.device), lent=lent)


def become(tensor: Any, other: Tensor) -> None:
    """Puts another tensor behind an object that the loop may hold. ``other`` is used up."""
    for each in (tensor, other):
        if type(each) is ShardedState:
            for listing in (each.cell.stand_ins, each.lent or {}):
                listing.pop(id(each), None)
    _torch.subclasses.swap(tensor, other)
    if type(tensor) is ShardedState:
        _enrol(tensor)


def _enrol(tensor: ShardedState) -> None:
    tensor.cell.stand_ins[id(tensor)] = tensor
    if tensor.lent is not None:
        tensor.lent[id(tensor)] = tensor


def _with_data(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags and type(args[0]) is ShardedState:
        raise RuntimeError(
            f"{func} cannot reshape sharded optimizer state in place; call the tensor's own "
            "method, or do it inside `with optimizer.full_state():`"
        )
    # Collectives and other libraries' operators do not declare what they write.
    shared = (
        _torch.subclasses.aliased_arguments(func, args, kwargs)
        if func.namespace == "aten"
        else None
    )
    kept = {id(t): t for t in leaves([args, [*kwargs.values()]] if shared is None else shared)}
    originals = {}

    def given(item: Any) -> Any:
        if type(item) is not ShardedState:
            return item
        if id(item) not in kept:
            return item.read()
        whole = item.plain()
        originals[id(whole)] = whole, item
        return whole

    result = func(*replaced(args, given), **replaced(kwargs, given))
    return originals[id(result)][1] if id(result) in originals else result


def _without_data(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operator's result, or NotImplemented if it needs the data now."""
    packet, first = func.overloadpacket, args[0] if args else None
    if packet in _FOREACH:
        others = [a if isinstance(a, list) else [a] * len(args[0]) for a in args[1:2]]
        for tensor, *rest in zip(args[0], *others, strict=True):
            getattr(tensor, _FOREACH[packet])(*rest)
        return None
    if type(first) is not ShardedState:
        return NotImplemented
    if func.is_view or packet is aten._unsafe_view:
        return _view(func, first, args[1:], kwargs)
    if not (isinstance(first.cell.value, Expression) and first.dim()):
        return NotImplemented
    if packet in (aten._to_copy, aten.clone, aten.zeros_like):
        return _copy(packet, first, kwargs)
    tags = func.tags
    if torch.Tag.nondeterministic_seeded in tags or isinstance(first.cell.value, Constant):
        return NotImplemented
    written = list(leaves(_torch.subclasses.aliased_arguments(func, args, kwargs)))
    if len(written) == 1 and written[0] is first and "out" not in kwargs:
        if torch.Tag.pointwise in tags or packet in _BY_ELEMENT or packet in _BY_POSITION:
            return _edit(func, first, args, kwargs)
    elif not written and torch.Tag.pointwise in tags and first.is_entire:
        return _compute(func, first, args, kwargs)
    return NotImplemented


def _view(func: Any, tensor: ShardedState, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    cell = tensor.cell
    if func in (aten.detach.default, aten.alias.default):
        return stand_in(cell, Window.of(tensor), tensor.lent)
    shapes = func(Window.of(tensor).on(cell.layout.empty(cell.dtype, "meta")), *args, **kwargs)
    if any(t.dtype != cell.dtype or t.is_conj() or t.is_neg() for t in leaves(shapes)):
        return NotImplemented
    return replaced(shapes, lambda shape: stand_in(cell, Window.of(shape), tensor.lent))


def _copy(packet: Any, tensor: ShardedState, options: dict[str, Any]) -> Any:
    """A move changes no value. So the owner's part may go to the host at once, to make room."""
    cell, value = tensor.cell, tensor.cell.value
    same_layout = options.get("memory_format") in (None, torch.preserve_format)
    plain = options.get("layout") in (None, torch.strided) and not options.get("pin_memory")
    assert isinstance(value, Expression)
    if not (tensor.is_entire and same_layout and plain and value.leaves):
        if packet is aten._to_copy and plain and options.get("device") == HOST:
            return aten._to_copy(tensor.read(HOST), **options)
        return NotImplemented
    dtype = options.get("dtype") or cell.dtype
    device = torch.empty(0, device=options.get("device") or cell.device).device  # with its index
    if device.type == "meta":
        return cell.layout.empty(dtype, device)
    if packet is aten.zeros_like:
        value = Call(aten.zero_.default, (Blank(tensor.shape, dtype),), {}, in_place=True)
    elif dtype != cell.dtype:
        value = Call(aten._to_copy.default, (value,), {"dtype": dtype})
    for leaf in value.leaves if device == HOST != cell.device else ():
        leaf.source.park(leaf)
    return stand_in(Cell(value, cell.layout, dtype, device))


def _edit(func: Any, tensor: ShardedState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    cell, packet = tensor.cell, func.overloadpacket
    # `v[v.isnan()] = 0` goes by element. Any other index, and what is put there, may be anywhere.
    masking = packet is aten.index_put_ and not args[2].dim() and len(args[1]) == 1
    if (found := _arguments(tensor, args, kwargs, masking or packet not in _BY_POSITION)) is None:
        return NotImplemented
    _rehearse(func, tensor, args, kwargs)
    (first, *rest), options = found
    if not tensor.is_entire:
        cell.set(Call(func, (first, *rest), options, True, Window.of(tensor), cell.layout))
    else:
        first = Blank(tensor.shape, cell.dtype) if packet in _OVERWRITES else first
        layout = cell.layout if packet in _BY_POSITION else None
        cell.set(Call(func, (first, *rest), options, True, None, layout))
    return tensor


def _compute(func: Any, tensor: ShardedState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = [t for t in leaves([args, [*kwargs.values()]]) if isinstance(t, Tensor)]
    if any(t.requires_grad for t in tensors):
        return NotImplemented
    if torch.broadcast_shapes(*(t.shape for t in tensors)) != tensor.shape:
        return NotImplemented
    if (found := _arguments(tensor, args, kwargs, True)) is None:
        return NotImplemented
    if not isinstance(sample := _rehearse(func, tensor, args, kwargs), Tensor):
        return NotImplemented
    return stand_in(Cell(Call(func, *found), tensor.cell.layout, sample.dtype, tensor.device))


def _arguments(
    first: ShardedState, args: tuple[Any, ...], kwargs: dict[str, Any], aligned: bool
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """As expressions. Other state stays one if its elements are ``aligned`` with the first's."""
    tensors = [t for t in leaves([args, [*kwargs.values()]]) if isinstance(t, Tensor)]
    values = [t.cell.value for t in tensors if type(t) is ShardedState]
    deep = any(isinstance(value, Call) and value.depth >= _DEEPEST for value in values)
    if deep or any(t.layout is not torch.strided for t in tensors):
        return None

    def given(item: Any) -> Any:
        if type(item) is not ShardedState:
            return operand(item) if isinstance(item, Tensor) else item
        cell = item.cell
        alike = cell.layout == first.cell.layout and Window.of(item) == Window.of(first)
        if aligned and alike and isinstance(cell.value, Leaf | Call):
            return cell.value
        return operand(item.read())

    return (first.cell.value, *replaced(args[1:], given)), replaced(kwargs, given)


def _rehearse(func: Any, first: ShardedState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs the operator on other data. A mistake is then raised now, and not in the next step."""
    tensors = [t for t in leaves([args, [*kwargs.values()]]) if isinstance(t, Tensor)]
    alike = all(t.shape == first.shape or not t.dim() for t in tensors)
    small = alike and func.overloadpacket not in _BY_POSITION

    def given(item: Any) -> Any:
        if not isinstance(item, Tensor) or not item.dim() and type(item) is not ShardedState:
            return item
        if small or type(item) is ShardedState:
            shape = [min(n, 1) for n in item.shape] if small else item.shape
            fill = not (func.overloadpacket in _BY_POSITION and item is not first)
            return torch.full(shape, fill, dtype=item.dtype, device=item.device)
        return item

    return func(*replaced(args, given), **replaced(kwargs, given))
