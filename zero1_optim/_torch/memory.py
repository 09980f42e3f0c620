"""Which tensors share memory, and who else can reach it.

The answers come from reference counts, which are exact at any time. Garbage that is not collected
yet counts as a holder, which can only cost a speed-up.
"""

import ctypes
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .names import optional, private, require

require("""
Tensor._base Tensor._cdata Tensor._version _C._is_alias_of
""")

# These are called for every parameter at every step, and so are not written in Python.
version = operator.attrgetter("_version")  # grows with every in-place write that autograd can see
use_count: Callable[[Tensor], int] = private("Tensor._use_count")
# Changes when ``swap_tensors`` puts another tensor, without our hooks, behind the object.
identity = operator.attrgetter("_cdata")
stream_of = private("_C._accelerator_getStream")  # the current one, by the device's index


def share_memory(a: Any, b: Any) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def storage_identity(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _refcount_at(address: int) -> int:
    """It follows the pointer to the virtual table. See c10/util/intrusive_ptr.h."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


# The CPU builds of torch 2.6 lack that function.
_storage_references: Callable[[int], int] = (
    optional("_C._storage_Use_Count", _refcount_at)
    if torch.__version__ < "2.8"
    else private("_C._storage_Use_Count")
)


def storage_users(tensor: Tensor) -> int:
    """How many tensors have this one's storage."""
    storage = tensor.untyped_storage()
    return _storage_references(storage._cdata) - 1  # the Python object is one


def has_other_holders(tensor: Tensor) -> bool:
    """Whether another tensor, an array or a storage object leads to its memory."""

    def references(tensor: Tensor) -> int:
        return sys.getrefcount(tensor.untyped_storage())

    alone = references(torch.empty(0, device="cpu"))
    return storage_users(tensor) > 1 or references(tensor) > alone


def has_memory_alone(tensor: Tensor) -> bool:
    """Whether a write to one element can be seen through this element of this tensor only."""
    if type(tensor) is not Tensor or not tensor.is_contiguous():
        return False
    # Memory that was borrowed, as from NumPy, cannot be resized.
    return tensor.untyped_storage().resizable() and storage_users(tensor) == 1


def is_shared(tensors: list[Tensor]) -> bool:
    """Whether the program can reach the one storage of some tensors by any other tensor."""

    def holders(view: Tensor) -> int:
        return sys.getrefcount(view._base)

    views = [tensor for tensor in tensors if tensor._base is not None]
    known = {identity(tensor) for tensor in tensors}
    hidden = [view for view in views if identity(view._base) not in known]
    known.update(identity(view._base) for view in hidden)
    unheld = holders(torch.empty(1, device="cpu").view(1))
    return storage_users(tensors[0]) > len(known) or any(holders(v) > unheld for v in hidden)
