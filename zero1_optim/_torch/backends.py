"""Making, using and ending a backend, such as NCCL's, that belongs to no process group."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .groups import backend_name, options_of
from .names import require

require("""
distributed.Backend._plugins
""")

# It takes the members' ranks in the group, and last a name for logs.
BackendMaker = Callable[[dist.Store, Sequence[int], timedelta, str], Any]


def backend_maker(group: dist.ProcessGroup, device: torch.device) -> BackendMaker | None:
    """Makes backends like the one that a group has for a device. None if we do not know how."""
    name = backend_name(group, device)
    if name == "nccl":
        return functools.partial(_private_nccl, group, device)
    plugin = dist.Backend._plugins.get(str(name).upper())
    if plugin is None or plugin.extended_api:
        return None
    return lambda store, members, timeout, _: plugin.creator_fn(
        store, members.index(group.rank()), len(members), timeout
    )


def backend_settings(group: dist.ProcessGroup, device: torch.device) -> dict[str, Any]:
    """The ``pg_options`` that a NCCL group was given, without what belongs to that group alone."""
    backend = group._get_backend(device)
    return nccl_settings(options_of(getattr(backend, "wrapped_pg", backend)))


def nccl_settings(options: Any) -> dict[str, Any]:
    if not hasattr(options, "is_high_priority_stream"):
        return {}
    config = getattr(options, "config", None)
    values = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    settings = {n: v for n, v in values.items() if isinstance(v, int | str) and n != "comm_name"}
    return settings | {"is_high_priority_stream": options.is_high_priority_stream}


def nccl_options(settings: dict[str, Any]) -> Any:
    options: Any = dist.ProcessGroupNCCL.Options()
    for name, value in settings.items():
        setattr(options if name == "is_high_priority_stream" else options.config, name, value)
    return options


@contextlib.contextmanager
def nccl_keeping_tensors() -> Iterator[None]:
    """A backend that is made inside holds a collective's tensors until ``wait()``.

    That is the default from torch 2.8 on. Before, ProcessGroupNCCL.cpp calls ``record_stream``
    unless it finds this variable, so a host that runs ahead keeps all gradients allocated.
    """
    name = "TORCH_NCCL_AVOID_RECORD_STREAMS"
    needed = torch.__version__ < "2.8" and name not in os.environ
    if needed:
        os.environ[name] = "1"
    try:
        yield
    finally:
        if needed:
            del os.environ[name]


def _private_nccl(
    group: dist.ProcessGroup,
    device: torch.device,
    store: dist.Store,
    members: Sequence[int],
    timeout: timedelta,
    name: str,
) -> Any:
    cls: Any = dist.ProcessGroupNCCL
    options = nccl_options(backend_settings(group, device))
    options.global_ranks_in_group = [dist.get_global_rank(group, member) for member in members]
    options._timeout, options.group_name = timeout, f"{options.global_ranks_in_group}/{name}"
    bound = {"device_id": device} if "device_id" in cls.__init__.__doc__ else {}
    with torch.cuda.device(device), nccl_keeping_tensors():
        backend = cls(store, members.index(group.rank()), len(members), options, **bound)
        backend.eager_connect_single_device(device)
    return backend


def shut_down(backend: Any) -> None:
    method = getattr(backend, "shutdown", None) or getattr(backend, "_shutdown", None)
    if method is not None:
        method()


def abort(backend: Any) -> None:
    """Ends its collectives, if it can. The binding lets other threads run meanwhile."""
    with contextlib.suppress(AttributeError, RuntimeError):
        getattr(backend, "wrapped_pg", backend).abort()


def single_tensor_collectives(backend: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A backend's reduce-scatter and all-gather, under the names that this torch gives them."""
    return (
        getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base,
        getattr(backend, "all_gather_single", None) or backend._allgather_base,
    )
