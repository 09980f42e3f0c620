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
    command = [compiler, "-std=c++20", "-O0", "-w", "-shared", "-fPIC", _SOURCE, "-o", target]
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
        return controls.collectives(dist.ProcessGroupGloo(store, rank, size, timeout))

    dist.Backend.register_backend(COLLECTIVES, backend, devices=[DEVICE])
    return controls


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
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    return module
