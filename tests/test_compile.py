"""torch.compile around a model, or around a whole step, which must leave our own code alone."""

import copy
import functools
import importlib
from pathlib import Path

import pytest
import torch
from torch._dynamo import compiled_autograd, convert_frame
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import zero1_optim
from tests import simdevice
from tests.gradients.test_tied_embeddings import Language
from tests.harness import ranks
from tests.reference import SGD, batch, clip, compare, count_fetches, mlp, rank, train
from zero1_optim import load_checkpoint, save_checkpoint
from zero1_optim.gradients import tied_embeddings as tied

BACKENDS = pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)], indirect=True
)
needs_callbacks = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="compiled autograd raises by itself at the first hook"
)


@pytest.fixture
def backend(request):
    if request.param == "inductor" and request.node.callspec.params["job"][1] == simdevice.BACKEND:
        pytest.skip("inductor has no code generator for the simulated device")
    return request.param


def compiled_functions():
    """The package's functions that the compiler has taken up, but for some that do no work."""
    codes = filter(None, (reference() for reference in convert_frame.input_codes.seen))
    package = Path(zero1_optim.__file__).parent
    names = {code.co_name for code in codes if package in Path(code.co_filename).parents}
    if torch.__version__ < "2.7":  # which cannot skip a function that it may also inline
        names.discard("registered")
    return names - {"__init__", "__post_init__", "param_groups", "no_sync"}


@pytest.mark.parametrize("wrap", [False, True], ids=["bare", "ddp"])
@BACKENDS
@ranks(2, timeout=280)
def test_a_compiled_model(wrap, backend):
    def loop(job):
        torch.compiler.reset()
        job.model = torch.compile(job.model, backend=backend)
        return train(job, between=clip)

    compare(loop, wrap=wrap, grad_sync="reduce_scatter")


@ranks(1, 2)
def test_a_whole_graph_for_a_model_that_makes_modules_in_forward():
    """Making one calls the hook that looks out for DDP wrappers."""

    def loop(job):
        torch.compiler.reset()
        job.model = torch.compile(
            lambda x: job.module[2:](job.module[:2](x)), backend="eager", fullgraph=True
        )
        train(job)

    compare(loop)


@ranks(2)
def test_a_ddp_wrapper_made_in_a_compiled_function_is_noticed():
    def loop(job):
        def wrap():
            job.model, job.wrapped = DistributedDataParallel(job.module), True

        torch.compiler.reset()
        torch.compile(wrap, backend="eager")()
        train(job, between=clip)

    compare(loop)


@pytest.mark.parametrize(
    "case",
    [
        "ddp",
        "overlap",
        *(pytest.param(c, marks=pytest.mark.slow) for c in ("bare", "all_reduce", "tied")),
    ],
)
@BACKENDS
@ranks(2, timeout=280)
def test_a_compiled_step(case, backend):
    def loop(job):
        params = list(job.module.parameters())
        # Compiled code would hide the tie.
        model = torch.compiler.disable(job.model.forward) if case == "tied" else job.model

        def accumulate(x):  # apart, as a context manager keeps its function from being compiled
            with job.no_sync():
                job.backward(model(x).square().mean())

        def one_step(first, second):
            job.opt.zero_grad()
            accumulate(first)
            job.backward(model(second).square().mean())
            norm = torch.nn.utils.clip_grad_norm_(params, 0.05)
            params[-2].grad /= 2
            params[-2].grad *= 3
            params[2].grad += 0.5
            params[2].grad **= 2
            params[2].grad -= 0.25
            params[0].grad.data = params[0].grad.clamp(-0.003, 0.003)
            stored = torch.empty(0).set_(params[1].grad.untyped_storage())
            seen = norm, stored.clone(), params[2].grad.abs().max(), params[-1].grad.tolist()
            job.opt.step()
            return seen

        if job.sharded:
            torch.compiler.reset()
            one_step = torch.compile(one_step, backend=backend)
            if case == "overlap":
                job.opt.overlap_gather(job.module)
        seen = []
        for step in range(4):
            fetched.clear()  # torch 2.16 holds on to the plain gradients that a compilation meets
            seen.append(one_step(batch(step), batch(10 + step)))
        return seen

    tied.BYTES_PER_NODE = 0
    grad_sync = "all_reduce" if case == "all_reduce" else "reduce_scatter"
    fetched = count_fetches()
    compare(loop, Language if case == "tied" else mlp, wrap=case == "ddp", grad_sync=grad_sync)
    assert not {3, 4} & set(fetched)  # clipping and scaling need no data
    assert not compiled_functions()


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["kept", "recomputed", "reentrant"])
@BACKENDS
@ranks(2, timeout=280)
def test_compiling_anew_while_gradients_accumulate(reentrant, backend):
    """The compiler inspects each parameter's gradient, in backward too if a block is run again."""

    def loop(job):
        torch.compiler.reset()
        block = torch.compile(job.module[2:], backend=backend) if job.sharded else job.module[2:]
        if reentrant is not None:
            block = functools.partial(checkpoint, block, use_reentrant=reentrant)
        for step in range(2):
            job.opt.zero_grad(set_to_none=False)
            for rows in (5, 3 - rank()):
                hidden = job.module[:2](batch(step)[:rows])
                job.backward(block(hidden).square().mean())
            clip(job)
            job.opt.step()

    fetched = count_fetches()
    compare(loop)
    assert not fetched


@ranks(2)
def test_building_saving_and_closing_in_a_compiled_function(tmp_path):
    def loop(job):
        def between_steps():
            state = job.opt.state_dict()
            if job.sharded:
                job.opt.summary()
                save_checkpoint(tmp_path / "last", job.module, job.opt)
                job.opt.close()
            job.opt = job.optimizer(job.module[:2].parameters(), **SGD())
            job.opt.load_state_dict(state)
            if job.sharded:
                load_checkpoint(tmp_path / "last", job.module, job.opt)
                copy.deepcopy(job.opt).close()
            job.opt.add_param_group({"params": job.module[2:].parameters()})

        train(job, 2)
        job.module.zero_grad()
        torch.compiler.reset()
        (torch.compile(between_steps, backend="eager") if job.sharded else between_steps)()
        train(job, 2)

    compare(loop, groups=lambda module: module[:2].parameters())
    assert not compiled_functions()


def compiled_backward(loss):
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


@needs_callbacks
@pytest.mark.parametrize("grad_sync", ["reduce_scatter", "all_reduce"])
@ranks(2)
def test_compiled_autograd_is_refused_where_we_would_average(grad_sync):
    """The round would never end, and clipping would see each rank's own gradient."""

    def loop(job):
        for lenient in (False, True):
            if job.sharded:
                importlib.import_module("torch._dynamo.config").suppress_errors = lenient
                job.opt.zero_grad()
                with pytest.raises(RuntimeError, match="compiled autograd does not tell"):
                    compiled_backward(job.loss(0))
            train(job, 2, between=clip)

    compare(loop, grad_sync=grad_sync)


@pytest.mark.slow
@needs_callbacks
@ranks(2)
def test_compiled_autograd_where_ddp_averages():
    def loop(job):
        torch.compiler.reset()
        job.model, ddp = torch.compile(job.model, backend="eager"), job.model
        for step in range(3):
            job.opt.zero_grad()
            with ddp.no_sync():
                compiled_backward(job.loss(step))
            compiled_backward(job.loss(10 + step))
            clip(job)
            job.opt.step()

    importlib.import_module("torch._dynamo.config").optimize_ddp = "python_reducer"
    compare(loop, wrap=True, grad_sync="external")
