"""A simulated accelerator, ``"sim"``, and a collective backend for it, ``"simccl"``.

Its memory is the host's and its kernels are the CPU's, but torch treats it as an accelerator:
``is_cpu`` is false, backward runs on autograd's device thread, mixing it with CPU tensors raises,
and it has streams, events and pinned memory. `load` adds it to the process for good, so only ranks
call that. It returns the controls:

``reset()``, ``counts()``
    What has happened since the last reset. See `counts`.
``log()``, ``note(text)``
    The collectives in the order of their launch, with their bytes. ``note`` adds a line.
``delay_collectives(seconds)``
    Each starts late, so a buffer that is read or reused before ``wait()`` gives a wrong result.
``lock_driver_while_waiting(on)``
    A thread inside ``wait()`` blocks other threads' copies to the host, as CUDA can.
``hang_like_nccl()``
    From then on a collective that loses a peer ends only when its communicator is aborted, and
    ``synchronize()`` and ``abort()`` wait for the collectives of all communicators.
``start_dry_run()``, ``mark(name, key=0)``, ``take_trace()``
    For models of any size. From then on a block of over 64 KiB, on the device or the host, has
    addresses but no values, and reads as zeros. Kernels and collectives that would touch one do
    not run. All work goes to a trace, which ``benchmarks.dryrun`` times: see `take_trace`. Call it
    on the training thread, before any tensor or process group is made. It cannot be undone.
``skip_collectives()``
    In a dry run, small collectives too are only traced, so that a rank can go on without its peers.

It cannot show time, which of CUDA's calls really block, or NCCL's own behaviour. Kernels run at
once, so a missing wait between two streams gives no wrong value. ``wait()`` blocks here, but on
NCCL it only orders streams, so it is not counted as a sync. Sends and receives never hold up a
collective, as they can on NCCL.
"""

import collections
import contextlib
import functools
import hashlib
import importlib.util
import os
import secrets
import shutil
import subprocess
import sys
import sysconfig
import types
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

DEVICE, COLLECTIVES = "sim", "simccl"
BACKEND = f"cpu:gloo,{DEVICE}:{COLLECTIVES}"

_SOURCE = Path(__file__).with_name("simdevice.cpp")
_BUILDS = Path(__file__).parents[2] / "build" / "simdevice"


class NoCompiler(RuntimeError):
    pass


@functools.cache
def build():
    """Compiles the device once for each torch, Python and source. Returns the library's path."""
    identity = f"{torch.__version__} {torch.__file__} {sys.version} {_SOURCE.read_text()}"
    library = _BUILDS / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.so"
    _BUILDS.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILDS / "lock"):
        if not library.exists():
            _compile(unfinished := library.with_suffix(".part"))
            unfinished.replace(library)
    return library


def _compile(target):
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        raise NoCompiler(f"the simulated device needs a C++ compiler, and {compiler} was not found")
    root = Path(torch.__file__).parent
    folders = [root / "include", root / "include/torch/csrc/api/include"]
    command = [
        compiler,
        "-std=c++20",
        "-O1",
        "-fvisibility=hidden",
        "-w",
        "-shared",
        "-fPIC",
        _SOURCE,
        "-o",
        target,
    ]
    command += [f"-I{folder}" for folder in (*folders, sysconfig.get_path("include"))]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += ["-DTORCH_EXTENSION_NAME=simdevice", f"-L{root / 'lib'}"]
    command += ["-lc10", "-ltorch_cpu", "-ltorch_python"]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"the simulated device does not compile:\n{finished.stderr[-4000:]}")


@functools.cache
def load():
    spec = importlib.util.spec_from_file_location("simdevice", build())
    controls = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(controls)
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    def backend(store, rank, size, timeout):
        key = _shared_key(store, rank) if controls.is_dry() else 0
        return controls.collectives(dist.ProcessGroupGloo(store, rank, size, timeout), key)

    dist.Backend.register_backend(COLLECTIVES, backend, devices=[DEVICE])
    return controls


def _shared_key(store, rank):
    """A number that tells a communicator from all others, in the traces of all its ranks."""
    if rank == 0:
        store.set("simccl key", str(secrets.randbits(62)))
    return int(store.get("simccl key"))


def take_trace():
    """What the host has asked for in a dry run since the last call, in order.

    Each entry is ``(kind, stream, name, nbytes, flops, count, key)``. The kinds are:

    ``kernel``, ``host_kernel``
        Moves ``nbytes`` in ``count`` tensors. Only a matrix product has ``flops``. Of the CPU's
        kernels, only those that touch a block without values appear.
    ``copy``, ``pageable_copy``
        ``nbytes`` go "to host" or "to device". The first kind has pinned memory.
    ``collective``
        On the communicator ``key``, which has ``count`` ranks and ``stream`` to itself.
    ``record``, ``wait``, ``sync``
        The event ``key`` is recorded on a stream, awaited by a stream, or awaited by the host.
    ``sync_device``
        The host waits for every stream.
    ``mark``
        From ``mark(name, key)``.
    """
    return load().take_trace()


def counts():
    """Exact figures since ``reset()``. A key that never occurred reads 0.

    ``kernels``
        Launches. A ``_foreach_`` or fused call is one.
    ``syncs``
        Times that the host waited for the device: ``item()``, blocking copies, ``synchronize``.
    ``polls``
        ``is_completed()`` and ``query()``. Whatever follows from their answer depends on timing.
    ``freed_in_use``
        Blocks freed before another stream's use of them was ordered before their own stream.
    ``bytes_to_host``, ``bytes_to_device``, ``pageable_copies``
        Copies between the two. The last counts those to host memory that is not pinned.
    ``collectives``, ``allocations``, ``pinned_allocations``, ``streams``
        How many were launched or made.
    ``allocated``, ``peak``, ``communicators``
        Device bytes now and at most, and the backends that exist now.
    """
    return collections.Counter(load().counts())


def _device_module():
    module = types.ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        Stream=lambda device=None, priority=0: torch.Stream(DEVICE),
        Event=lambda **options: torch.Event(DEVICE),
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        set_stream=torch.accelerator.set_stream,
        synchronize=lambda device=None: load().synchronize(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module
