import pytest
from hypothesis import given
from hypothesis import strategies as st

from zero1_optim.comm.launch import launched_ranks, read_launch, rendezvous_url


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


TORCHRUN = variables("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4")
HOROVOD = variables("HOROVOD_RANK=6 HOROVOD_SIZE=9 HOROVOD_LOCAL_RANK=0 HOROVOD_LOCAL_SIZE=3")
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=7 OMPI_COMM_WORLD_SIZE=10 OMPI_COMM_WORLD_LOCAL_RANK=2 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=5 PMIX_NAMESPACE=2100953089"
)
PMI = variables("PMI_RANK=9 PMI_SIZE=12 MPI_LOCALRANKID=3 MPI_LOCALNRANKS=6")
BATCH = variables(
    "SLURM_JOB_ID=4242 SLURM_JOB_NODELIST=gpu[01-04] SLURM_NTASKS=32 SLURM_PROCID=0 SLURM_LOCALID=0"
)
SRUN = BATCH | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=16 SLURM_STEP_NODELIST=gpu[03-04] "
    "SLURM_PROCID=12 SLURM_LOCALID=4"
)


def place(environ):
    launch = read_launch(environ)
    return launch.rank, launch.local_rank, launch.size


def url(environ):
    return rendezvous_url(read_launch(environ), environ)


@pytest.mark.parametrize(
    "environ, expected",
    [
        (SRUN, (12, 4, 16)),
        (SRUN | PMI, (9, 3, 12)),
        (SRUN | PMI | OPEN_MPI, (7, 2, 10)),
        (SRUN | PMI | OPEN_MPI | HOROVOD, (6, 0, 9)),
        (SRUN | PMI | OPEN_MPI | HOROVOD | TORCHRUN, (5, 1, 8)),
        (SRUN | variables("PMI_RANK=12 PMI_SIZE=16"), (12, 4, 16)),  # srun --mpi=pmi2
        (SRUN | variables("WORLD_SIZE=16 RANK="), (12, 4, 16)),
    ],
)
def test_the_innermost_launcher_wins(environ, expected):
    assert place(environ) == expected
    assert launched_ranks(environ) == expected[2]


@pytest.mark.parametrize(
    "environ",
    [
        {},
        BATCH,
        SRUN | variables("SLURM_STEP_ID=4294967290 SLURM_PROCID=0"),  # salloc's shell
        variables("RANK=0 WORLD_SIZE=1"),
        variables("WORLD_SIZE=1 LOCAL_RANK=-1 MASTER_ADDR=head"),
    ],
)
def test_a_process_that_nobody_will_join_is_alone(environ):
    assert place(environ) == (0, 0, 1)


@pytest.mark.parametrize(
    "environ, message",
    [
        (variables("RANK=8"), "RANK=8 is set without WORLD_SIZE;"),
        (BATCH | variables("WORLD_SIZE=32"), "WORLD_SIZE=32 is set without RANK"),
        (variables("OMPI_COMM_WORLD_SIZE=2"), "without OMPI_COMM_WORLD_RANK"),
        (variables("PMI_RANK=1 PMI_SIZE=2"), "without MPI_LOCALRANKID"),
        (BATCH | variables("SLURM_PROCID=3"), "SLURM_PROCID=3 .* SLURM_STEP_ID"),
        (SRUN | variables("WORLD_SIZE=2"), "WORLD_SIZE=2 contradicts .*SLURM_STEP_NUM_TASKS=16"),
        (TORCHRUN | variables("RANK=8"), "RANK=8 contradicts WORLD_SIZE=8"),
        (TORCHRUN | variables("LOCAL_RANK=4"), "LOCAL_RANK=4 contradicts LOCAL_WORLD_SIZE=4"),
        (SRUN | variables("SLURM_LOCALID=16"), "SLURM_LOCALID=16 contradicts"),
        (PMI | variables("MPI_LOCALNRANKS=13"), "MPI_LOCALNRANKS=13 contradicts PMI_SIZE=12"),
        (TORCHRUN | variables("RANK=-1"), "RANK='-1' is not a whole number"),
        (TORCHRUN | variables("WORLD_SIZE=$N"), r"WORLD_SIZE='\$N' is not a whole number"),
    ],
)
def test_variables_that_do_not_add_up_are_named(environ, message):
    with pytest.raises(ValueError, match=message):
        read_launch(environ)
    assert launched_ranks(environ) == 1


@given(
    st.dictionaries(
        st.sampled_from(sorted(TORCHRUN | HOROVOD | OPEN_MPI | PMI | SRUN)),
        st.sampled_from(["", "0", "1", "2", "3", "-1", " 2", "x", "²"]),
    )
)
def test_any_variables_give_a_valid_place_or_a_value_error(environ):
    size = launched_ranks(environ)
    try:
        launch = read_launch(environ)
    except ValueError:
        assert size == 1
    else:
        assert 0 <= launch.rank < size and 0 <= (launch.local_rank or 0) < size


@pytest.mark.parametrize(
    "nodes, host",
    [
        ("solo", "solo"),
        ("a,b", "a"),
        ("gpu[007-010]", "gpu007"),
        ("gpu-[9,11-13],cpu[1-2]", "gpu-9"),
        ("head,gpu[1-2]", "head"),
        ("r[1-2]-n[07-09,12].cluster.test", "r1-n07.cluster.test"),
    ],
)
def test_ranks_meet_on_the_first_node_of_the_step(nodes, host):
    assert url(SRUN | {"SLURM_STEP_NODELIST": nodes, "MASTER_PORT": "7"}) == f"tcp://{host}:7"


@pytest.mark.parametrize(
    "environ, host",
    [
        (SRUN | variables("MASTER_ADDR=head"), "head"),
        (TORCHRUN | variables("MASTER_ADDR=::1"), "[::1]"),
        (TORCHRUN | variables("MASTER_ADDR=[::1]"), "[::1]"),
        (OPEN_MPI | variables("OMPI_COMM_WORLD_LOCAL_SIZE=10"), "127.0.0.1"),
        (SRUN | OPEN_MPI, "gpu01"),
    ],
)
def test_rendezvous_host(environ, host):
    assert url(environ | {"MASTER_PORT": "7"}) == f"tcp://{host}:7"


def test_the_default_port_is_shared_by_a_job_and_differs_between_jobs():
    assert url(SRUN) == url(SRUN | variables("SLURM_PROCID=0 SLURM_LOCALID=0"))
    assert url(SRUN) != url(SRUN | variables("SLURM_JOB_ID=4243"))
    assert url(SRUN) != url(SRUN | variables("SLURM_STEP_ID=1"))
    # mpirun starts the first node's ranks itself, and the others through srun.
    assert url(BATCH | OPEN_MPI) == url(SRUN | OPEN_MPI)
    assert url(BATCH | OPEN_MPI) != url(BATCH | OPEN_MPI | variables("PMIX_NAMESPACE=77"))


@pytest.mark.parametrize(
    "environ, message",
    [
        (OPEN_MPI, "MASTER_ADDR is not set.*mpirun -x MASTER_ADDR"),
        (PMI, "mpiexec -genv MASTER_ADDR"),
        (SRUN | variables("SLURM_STEP_NODELIST=gpu[1-"), "SLURM_STEP_NODELIST=.* is not a SLURM"),
        (SRUN | variables("MASTER_PORT=70000"), "MASTER_PORT=70000 is not a port"),
        (SRUN | variables("MASTER_ADDR=head:29500"), "the port goes in MASTER_PORT"),
    ],
)
def test_a_rendezvous_that_cannot_be_found_says_what_to_set(environ, message):
    with pytest.raises(ValueError, match=message):
        url(environ)
