"""What a launcher's environment variables say about this process: pure functions of a mapping.

Each launcher has its own names, and one may be started by another, so several sets can be present.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

# Derived ports stay below 32768, where Linux starts handing ports to outgoing connections.
_DERIVED_PORTS = range(20000, 30000)
# SLURM numbers its own steps (the batch script, salloc's shell) from here up.
_FIRST_RESERVED_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Launcher:
    """The names of one launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: tuple[str, ...]  # equal on all ranks of a job, and different from one job to the next
    address_hint: str


@dataclass(frozen=True)
class Launch:
    """This process's place in its job. ``launcher`` is None for a process started by hand."""

    launcher: Launcher | None = None
    rank: int = 0
    local_rank: int | None = 0  # None where only RANK and WORLD_SIZE are set, as by Kubeflow
    size: int = 1


TORCHRUN = Launcher(
    name="torchrun",
    rank="RANK",
    size="WORLD_SIZE",
    local_rank="LOCAL_RANK",
    local_size="LOCAL_WORLD_SIZE",
    job=(),
    address_hint="export MASTER_ADDR=<host> on every node",
)
_HOROVOD = Launcher(
    name="horovodrun",
    rank="HOROVOD_RANK",
    size="HOROVOD_SIZE",
    local_rank="HOROVOD_LOCAL_RANK",
    local_size="HOROVOD_LOCAL_SIZE",
    job=("HOROVOD_GLOO_RENDEZVOUS_PORT",),
    address_hint="horovodrun ... env MASTER_ADDR=<host> python ...",
)
_OPEN_MPI = Launcher(
    name="Open MPI",
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    job=("PMIX_NAMESPACE",),
    address_hint="mpirun -x MASTER_ADDR=<host> ...",
)
_PMI = Launcher(
    name="MPICH or Intel MPI",
    rank="PMI_RANK",
    size="PMI_SIZE",
    local_rank="MPI_LOCALRANKID",
    local_size="MPI_LOCALNRANKS",
    job=("SLURM_JOB_ID",),
    address_hint="mpiexec -genv MASTER_ADDR <host> ...",
)
_SLURM = Launcher(
    name="srun",
    rank="SLURM_PROCID",
    # SLURM_NTASKS can describe the whole allocation, of which a step may use a part.
    size="SLURM_STEP_NUM_TASKS",
    local_rank="SLURM_LOCALID",
    local_size="",
    job=("SLURM_JOB_ID", "SLURM_STEP_ID"),
    address_hint="export MASTER_ADDR=<host> before srun",
)
# Innermost first: srun may start mpirun's daemons, and either may start torchrun.
_PRECEDENCE = (TORCHRUN, _HOROVOD, _OPEN_MPI, _PMI, _SLURM)


def launched_ranks(environ: Mapping[str, str]) -> int:
    """How many ranks a launcher says it started; 1 if there is none, or its word is unclear."""
    try:
        return read_launch(environ).size
    except ValueError:
        return 1


def read_launch(environ: Mapping[str, str]) -> Launch:
    """Reads the innermost launcher's variables. Raises ValueError if they do not add up."""
    launcher = next((each for each in _PRECEDENCE if _started_us(each, environ)), None)
    if launcher is None:
        _check_alone(environ)
        return Launch()
    launch = _read_place(launcher, environ)
    # Batch scripts often export WORLD_SIZE and leave the rank to srun or mpirun.
    if environ.get("WORLD_SIZE") and _integer(environ, "WORLD_SIZE") != launch.size:
        raise ValueError(
            f"{_show(environ, 'WORLD_SIZE')} contradicts {launcher.name}'s "
            f"{_show(environ, launcher.size)}; unset WORLD_SIZE"
        )
    return launch


def rendezvous_url(launch: Launch, environ: Mapping[str, str]) -> str:
    """Where rank 0 listens, as an ``init_method``. Every rank of a job gets the same answer."""
    assert launch.launcher is not None
    host = _rendezvous_host(launch.launcher, launch.size, environ).strip("[]")
    port = _rendezvous_port(launch.launcher, environ)
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _started_us(launcher: Launcher, environ: Mapping[str, str]) -> bool:
    if not environ.get(launcher.rank):
        return False
    if launcher is _SLURM:
        # A batch script has SLURM_PROCID=0 too, though nobody starts the other ranks.
        step = environ.get("SLURM_STEP_ID", "")
        return step.isdecimal() and int(step) < _FIRST_RESERVED_STEP
    if launcher is _PMI and not environ.get(_PMI.local_rank):
        # srun --mpi=pmi2 sets PMI_RANK itself, and keeps the local rank in its own variable.
        return not _started_us(_SLURM, environ)
    return True


def _check_alone(environ: Mapping[str, str]) -> None:
    """Without this, each process of a half-described job would quietly train by itself."""
    if environ.get(_SLURM.rank, "") not in ("", "0"):
        raise ValueError(
            f"{_show(environ, _SLURM.rank)} says that srun started several ranks, but "
            "SLURM_STEP_ID names no job step; pass on all of srun's SLURM_* variables"
        )
    for launcher in _PRECEDENCE:
        if launcher is not _SLURM and environ.get(launcher.size, "") not in ("", "1"):
            raise _incomplete(environ, launcher.size, [launcher.rank])


def _read_place(launcher: Launcher, environ: Mapping[str, str]) -> Launch:
    alone = environ.get(launcher.size) == "1"
    optional = alone or launcher is TORCHRUN
    needed = [launcher.size] if optional else [launcher.size, launcher.local_rank]
    if missing := [name for name in needed if not environ.get(name)]:
        raise _incomplete(environ, launcher.rank, missing)

    names = (launcher.rank, launcher.size, launcher.local_rank, launcher.local_size)
    values = {name: _integer(environ, name) for name in names if environ.get(name)}
    for low, high, gap in (
        (launcher.rank, launcher.size, 1),
        (launcher.local_rank, launcher.size, 1),
        (launcher.local_rank, launcher.local_size, 1),
        (launcher.local_size, launcher.size, 0),
    ):
        if low in values and high in values and values[low] + gap > values[high]:
            raise ValueError(
                f"{_show(environ, low)} contradicts {_show(environ, high)}: it must be "
                f"{'below' if gap else 'at most'} that; correct them, or leave both to the launcher"
            )
    local_rank = values.get(launcher.local_rank, 0 if alone else None)
    return Launch(launcher, values[launcher.rank], local_rank, values[launcher.size])


def _rendezvous_host(launcher: Launcher, size: int, environ: Mapping[str, str]) -> str:
    if host := environ.get("MASTER_ADDR"):
        if host.count(":") == 1 or "/" in host:
            raise ValueError(
                f"MASTER_ADDR={host} must be a bare host name or address; "
                "the port goes in MASTER_PORT"
            )
        return host
    if environ.get(launcher.local_size) == str(size):
        return "127.0.0.1"
    # Under mpirun the step is that of its daemons, and need not include rank 0's node.
    steps = ("SLURM_STEP_NODELIST",) if launcher is _SLURM else ()
    for name in (*steps, "SLURM_JOB_NODELIST"):
        if environ.get(name):
            return _first_host(environ, name)
    raise ValueError(
        f"{_show(environ, launcher.size)} ranks may span several nodes, but MASTER_ADDR is not "
        f"set; set it to the host of rank 0: {launcher.address_hint}"
    )


def _first_host(environ: Mapping[str, str], name: str) -> str:
    """The first host of a SLURM node list: ``r1-n07`` for ``r[1-2]-n[07-09,12],login``."""
    host = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", environ[name]).split(",")[0]
    if not re.fullmatch(r"[\w.-]+", host):
        raise ValueError(
            f"{_show(environ, name)} is not a SLURM node list; "
            "set MASTER_ADDR to the host of rank 0"
        )
    return host


def _rendezvous_port(launcher: Launcher, environ: Mapping[str, str]) -> int:
    if environ.get("MASTER_PORT"):
        port = _integer(environ, "MASTER_PORT")
        if not 0 < port < 2**16:
            raise ValueError(f"MASTER_PORT={port} is not a port; choose one from 1 to 65535")
        return port
    # Two jobs that share a node must not meet at one port.
    job = " ".join(environ.get(name, "") for name in launcher.job).strip()
    if not job:
        return 29500  # torchrun's default
    return _DERIVED_PORTS[zlib.crc32(job.encode()) % len(_DERIVED_PORTS)]


def _integer(environ: Mapping[str, str], name: str) -> int:
    if not environ[name].strip().isdecimal():
        raise ValueError(
            f"{name}={environ[name]!r} is not a whole number from 0 up; correct it or unset it"
        )
    return int(environ[name])


def _incomplete(environ: Mapping[str, str], present: str, missing: list[str]) -> ValueError:
    return ValueError(
        f"{_show(environ, present)} is set without {' and '.join(missing)}; set what is missing "
        f"on every rank, or unset {present} if no launcher started this process"
    )


def _show(environ: Mapping[str, str], name: str) -> str:
    return f"{name}={environ[name]}"
