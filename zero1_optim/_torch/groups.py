"""What a process group keeps of its store, its backends and its collectives, and gloo's options."""

import contextlib
import json
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .names import optional, require

require("""
distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend
distributed.ProcessGroupGloo._Options distributed.distributed_c10d._get_process_group_store
distributed.distributed_c10d._world
""")


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def options_of(backend: Any) -> Any:
    try:
        return backend.options
    except (AttributeError, RuntimeError):  # it has none; torch 2.14 raises the latter
        return None


def group_timeout(group: dist.ProcessGroup) -> timedelta:
    for device in group._device_types:
        options = options_of(group._get_backend(device))
        if options is not None:
            return options._timeout
    return dist.default_pg_timeout


def backend_name(group: dist.ProcessGroup, device: torch.device) -> str | None:
    if device.type not in [known.type for known in group._device_types]:
        return None
    name = group._get_backend(device).name().lower()
    return "nccl" if name.startswith("nccl") else name  # torch has several implementations


def operations_started(reference: "weakref.ref[dist.ProcessGroup]") -> dict[str, int]:
    """What this rank has started on each backend of a group. gloo counts sends and receives too."""
    group, counts = reference(), {}
    for device in group._device_types if group is not None else ():
        with contextlib.suppress(RuntimeError):  # a backend that does not count
            backend: Any = group._get_backend(device)  # type: ignore[union-attr]
            counts[backend.name().lower()] = backend._get_sequence_number_for_group()
    return counts


def unfinished_on_gloo() -> dict[dist.ProcessGroup, str] | None:
    """The groups that have a gloo collective under way, each with its name, such as ``barrier``.

    That is read from the flight recorder (torch/csrc/distributed/c10d/FlightRecorder.hpp). None if
    the recorder is switched off, or this torch has none for gloo.
    """
    dump = optional("_C._distributed_c10d._dump_fr_trace_json")
    counts = json.loads(dump(False, True)).get("pg_status") if dump else None
    if not counts:
        return None
    if all(
        c["last_completed_collective"] == c["last_enqueued_collective"] for c in counts.values()
    ):
        return {}  # which spares the long list
    groups = {name: group for group, name in dist.distributed_c10d._world.pg_names.copy().items()}
    return {
        groups[entry["process_group"][0]]: entry["profiling_name"].removeprefix("gloo:")
        for entry in json.loads(dump(True, True)).get("entries", ())
        if not entry["retired"] and entry["process_group"][0] in groups
    }


def backends_on(kinds: set[str]) -> list[Any]:
    """What the process's groups use for some kinds of device."""
    groups = list(dist.distributed_c10d._world.pg_map)
    return [g._get_backend(d) for g in groups for d in g._device_types if d.type in kinds]


def has_accelerator_backend(group: dist.ProcessGroup) -> bool:
    return any(backend_name(group, device) != "gloo" for device in group._device_types)


def has_gloo(group: dist.ProcessGroup) -> bool:
    return any(backend_name(group, device) == "gloo" for device in group._device_types)


def gloo_at(address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    cls: Any = dist.ProcessGroupGloo
    options = cls._Options()
    options._devices, options._timeout = [cls.create_device(hostname=address)], timeout
    return cls(store, rank, size, options)


def gloo_pair(like: Any, store: dist.Store, rank: int, timeout: timedelta) -> Any:
    """Two ranks that only send and receive, through the listener and the thread of ``like``."""
    cls: Any = dist.ProcessGroupGloo
    options = cls._Options()
    options._devices, options._timeout, options._threads = like.options._devices, timeout, 0
    return cls(store, rank, 2, options)


def gloo_interface_count(backend: Any) -> int:
    return len(backend.options._devices)
