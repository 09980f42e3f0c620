"""``optimizer.state``: whole inside full_state(), and honest about being partial outside it."""

import collections
import copy
import io
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import ON_GPU, cpu_only, ranks
from tests.reference import ADAMW, SGD, Job, assert_same, batch, compare, mlp, rank, train, whole
from zero1_optim import ShardedOptimizer
from zero1_optim.update import exposure
from zero1_optim.update.exposure import Exposure

UNDATED = "state_dict.. includes edits that rank 1 .*barrier"


def moments(job):
    return [v for entry in job.opt.state.values() for v in entry.values() if v.dim()]


def one_tensor_each():
    """Two parameters after a step, each owned whole by one of two ranks."""
    params = [nn.Parameter(torch.ones(size)) for size in (90, 80)]
    optimizer = ShardedOptimizer(torch.optim.AdamW, params, partition="tensors")
    sum(map(torch.sum, params)).backward()
    optimizer.step()
    return params, optimizer


@ranks(1, 3, simulated=True)
def test_rows_are_reset_and_norms_logged():
    warnings.simplefilter("error", UserWarning)

    def loop(job):
        train(job, 2)
        with whole(job):
            seen = [copy.deepcopy(job.opt.state[p]) for p in job.module.parameters()]
            seen += [job.opt.state[p]["exp_avg"].norm() for p in job.module.parameters()]
            job.opt.state[job.module[0].weight]["exp_avg"][:20] = 0
            del job.opt.state[job.module[2].bias]
            entry = job.opt.state[job.module[2].weight]
            entry["exp_avg"] = entry["exp_avg"].flip(0)
            seen.append(copy.deepcopy(job.opt.state_dict()["state"]))
        train(job, 2)
        return seen

    for options in ({}, {"partition": "tensors"}, {"bucket_cap_mb": 1}):
        compare(loop, optimizer=ADAMW(), **options)


@ranks(2)
def test_only_the_given_parameters_are_gathered():
    job = compare(optimizer=ADAMW())
    first, second = job.module[0].weight, job.module[2].weight
    expected = job.opt.state_dict()
    with job.opt.full_state(first):
        assert job.opt.state[first]["exp_avg"].shape == first.shape
        assert job.opt.state[second]["exp_avg"].numel() < second.numel()
        if rank() == 0:
            assert_same(job.opt.state_dict(), expected, 0)
        for joint in (job.opt.step, lambda: job.opt.load_state_dict(expected)):
            with pytest.raises(RuntimeError, match="cannot run inside full_state"):
                joint()
    assert job.opt.state[first]["exp_avg"].numel() < first.numel()
    with pytest.raises(ValueError, match="item 0 given to full_state"):
        job.opt.full_state([torch.ones(1)]).__enter__()
    with pytest.raises(ValueError, match="different parameters"):
        job.opt.full_state([first, second][rank()]).__enter__()
    assert_same(job.opt.state_dict(), expected, 0)


@ranks(2)
def test_an_exception_on_one_rank_leaves_the_state_usable():
    def loop(job):
        train(job, 2)
        try:
            with whole(job):
                job.opt.state[job.module[0].weight]["exp_avg"][3] = 1
                if rank() == 1:
                    raise KeyError
        except KeyError:
            pass
        train(job, 2)

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_a_parameter_grows_with_its_state():
    def loop(job):
        weight = job.module.weight
        for step in range(4):
            if step == 2:
                with whole(job):
                    weight.data = torch.cat([weight.data, weight.data[:5]])
                    buffer = job.opt.state[weight]["momentum_buffer"]
                    job.opt.state[weight]["momentum_buffer"] = torch.cat([buffer, buffer[:5]])
            job.backward(job.module(batch(step)).square().mean())
            job.opt.step()
            job.opt.zero_grad()

    compare(loop, lambda: nn.Linear(7, 40, bias=False))


@ranks(2)
def test_indexing_and_reducing_a_part_warn_once():
    from zero1_optim._registry import registry

    job = compare(optimizer=ADAMW())
    held = job.opt.state[job.module[2].weight]["exp_avg"]
    train(job, 1)
    uses = [
        lambda v: v[:20].zero_(),
        lambda v: v.__setitem__(3, 0),
        lambda v: v.norm(),
        lambda v: v.data.float().abs().mean(),
        lambda v: torch.max(v.detach().cpu(), 0),
        lambda v: v.index_fill_(0, torch.tensor([0]), 0),
        lambda v: torch._foreach_norm([v]),
        lambda v: torch.cat([v.flatten(), v]).sum(),
        lambda v: torch._foreach_abs([v, v])[1].sum(),
    ]
    for use in uses:
        registry.warned_of_partial_state = False
        with pytest.warns(UserWarning, match="full_state") as caught:
            use(held), use(held)
        assert [warning.filename for warning in caught] == [use.__code__.co_filename]


@ranks(2)
def test_elementwise_edits_and_moves_are_silent():
    warnings.simplefilter("error", UserWarning)

    def between(job, step):
        for entry in job.opt.state.values():
            for key, value in entry.items():
                if value.dim():
                    value.mul_(0.5)
                    value[value > 0.01] = 0.01
                    value[:] = value.clamp(min=-0.01)
                    value.data = value.data.cpu().to(value.device)
                    entry[key] = value.cpu().clone().to(value.device) if step % 2 else value

    job = compare(lambda job: train(job, between=between), optimizer=ADAMW())
    file = io.BytesIO()
    torch.save([moments(job), copy.deepcopy(moments(job))], file)
    file.seek(0)
    saved = [v for entry in job.opt.state_dict()["state"].values() for v in entry.values()]
    assert {type(v) for v in sum(torch.load(file, weights_only=True), saved)} == {torch.Tensor}


@cpu_only
@ranks(2)
def test_storage_is_freed_and_refilled():
    def loop(job):
        train(job, 2)
        held = moments(job)
        for _ in range(2):
            parked = [tensor.clone() for tensor in held]
            for tensor in held:
                tensor.untyped_storage().resize_(0)
            for tensor, values in zip(held, parked):
                tensor.untyped_storage().resize_(values.nbytes)
                tensor.copy_(values)
            train(job, 2)

    compare(loop, optimizer=ADAMW(), bucket_cap_mb=1)


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(2)
def test_one_ranks_state_dict_has_exactly_its_own_edits(partition):
    job = compare(make_model=mlp, optimizer=SGD(), partition=partition)

    def buffers():
        return [entry["momentum_buffer"] for entry in job.opt.state_dict()["state"].values()]

    time.sleep(0.2 * rank())  # the peer is behind
    warnings.filterwarnings("ignore", UNDATED)
    for tensor in moments(job):
        tensor.zero_()
    assert rank() or not any(buffer.any() for buffer in buffers())
    train(job, 1)

    if rank() == 0:  # the peer is ahead
        time.sleep(0.2)
        with pytest.raises(RuntimeError, match="rank 1 has made other edits.*full_state"):
            buffers()
    for tensor in moments(job):
        tensor.zero_()
    train(job, 1)

    for tensor in moments(job)[: rank()]:  # of which the first rank holds nothing
        tensor.fill_(7)
    dist.barrier()
    assert any((buffer == 7).any() for buffer in buffers())


@ranks(2)
def test_all_ranks_save_after_edits_that_only_the_owner_sees():
    """Each rank has made more edits than its peer to one of two optimizers."""
    params = [nn.Parameter(torch.ones(size)) for size in (90, 80, 70, 60)]
    optimizers = [
        ShardedOptimizer(torch.optim.AdamW, pair, partition="tensors")
        for pair in (params[:2], params[2:])
    ]
    for between in (dist.barrier, lambda: sum(map(torch.sum, params)).backward()):
        sum(map(torch.sum, params)).backward()
        for optimizer in optimizers:
            optimizer.step()
        dist.barrier()
        dist.barrier()
        optimizers[0].state.pop(params[0], None)
        optimizers[1].state.pop(params[3], None)
        between()
        assert [[*optimizer.state_dict()["state"]] for optimizer in optimizers] == [[1], [0]]


@ranks(2, timeout=20)
def test_a_peer_that_has_saved_and_gone_on_is_not_waited_for(tmp_path):
    params, optimizer = one_tensor_each()
    owner = bool(optimizer.state.pop(params[0], None))
    dist.barrier()
    time.sleep(2.3 * owner)  # longer than its peer waits for it
    assert [*optimizer.state_dict()["state"]] == [1]
    if owner:
        (tmp_path / "saved").touch()
    while not (tmp_path / "saved").exists():
        time.sleep(0.01)


@ranks(2)
def test_state_that_the_loop_replaces_is_freed():
    """As when it is moved to the host, to make room between steps."""
    for master_dtype in (None, torch.float64):
        for partition in ("elements", "tensors"):
            job = Job(True, mlp, False, {"master_dtype": master_dtype, "partition": partition})
            job.opt = job.optimizer(job.module.parameters(), **SGD())
            for _ in range(2):
                train(job, 2)
                old = [weakref.ref(tensor.untyped_storage()) for tensor in moments(job)]
                for entry in job.opt.state.values():
                    entry.update({key: value.clone() for key, value in entry.items()})
                assert old and not any(storage() is not None for storage in old)


@ranks(2)
def test_edits_through_held_entries_are_not_dated_before_a_barrier():
    for keep_old in (False, True):
        job = compare(optimizer=SGD())
        entries = [entry for entry in job.opt.state.values() if entry]
        zeros = [torch.zeros(entry["momentum_buffer"].shape) for entry in entries]
        old = moments(job) * keep_old
        dist.barrier()
        if rank() == 0:  # the peer is ahead
            time.sleep(0.3)
            with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
                job.opt.state_dict()
        for entry, tensor in zip(entries, zeros):
            entry["momentum_buffer"] = tensor
        dist.barrier()
        del old


@ranks(2)
def test_a_peer_that_has_sent_a_message_is_still_waited_for():
    job, message = compare(optimizer=SGD()), torch.ones(1, device="cpu")
    held = moments(job)
    exposure._SETTLE_SECONDS, exposure._CATCH_UP_SECONDS = 0.1, 3.0
    if rank():
        sending = dist.isend(message, 0)
        time.sleep(0.6)
    for tensor in held:
        tensor.zero_()
    if rank():
        sending.wait()
    else:
        assert not any(e["momentum_buffer"].any() for e in job.opt.state_dict()["state"].values())
        dist.recv(message, 1)


@ranks(2)
def test_a_slow_peer_is_not_taken_for_one_that_edits():
    """Rank 1 is still in its first look at the state, and then still in a step."""
    job = compare(optimizer=SGD())
    mark = Exposure.mark

    def late(*args):
        time.sleep(0.2 * rank())
        mark(*args)

    Exposure.mark = late
    if rank() == 1:
        moments(job)
    else:
        time.sleep(0.1)
        job.opt.state_dict()
    train(job, 1)
    saved = job.opt.state_dict()["state"]
    with job.opt.full_state():
        assert_same(list(saved.values()), [job.opt.state[p] for p in job.module.parameters()])


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(2)
def test_edits_through_held_tensors_after_a_barrier(partition):
    job = compare(optimizer=SGD(), partition=partition)
    held = moments(job)
    dist.barrier()
    if rank() == 0:
        time.sleep(0.2)
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
    for tensor in held:
        tensor.data.zero_()
    dist.barrier()
    assert not any(e["momentum_buffer"].any() for e in job.opt.state_dict()["state"].values())


@ranks(1, 2)
def test_a_whole_state_is_saved_with_its_parameters_strides():
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last).bfloat16()
    options = {"master_dtype": torch.float32, "shard_size": 1}
    optimizer = ShardedOptimizer(torch.optim.AdamW, conv.parameters(), **options)
    conv.weight.sum().backward()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["exp_avg"].stride() == conv.weight.stride()


@pytest.mark.parametrize("edit", ["another name", "another parameter", "step", "data"])
@ranks(2)
def test_a_peer_that_edits_again_after_a_barrier(edit):
    params = [nn.Parameter(torch.ones(9000)) for _ in range(2)]
    optimizer = ShardedOptimizer(torch.optim.AdamW, params, bucket_cap_mb=0.002)
    sum(map(torch.sum, params)).backward()
    optimizer.step()
    first, second = (dict(optimizer.state[param]) for param in params)
    assert f"{first['step']:.0f}" == "1"
    first["exp_avg"].zero_()
    dist.barrier()
    if rank() == 0:
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            optimizer.state_dict()
    if edit == "data":
        second["exp_avg"].data = torch.zeros(second["exp_avg"].shape)
    else:
        names = {"another name": first["exp_avg_sq"], "another parameter": second["exp_avg"]}
        names.get(edit, second["step"]).zero_()
    dist.barrier()
    assert not optimizer.state_dict()["state"][0]["exp_avg"].any()


@ranks(1, 2)
def test_state_is_reset_through_setstate():
    def loop(job):
        train(job, 2)
        job.opt.__setstate__({"state": collections.defaultdict(dict)})
        train(job, 2)

    compare(loop, optimizer=ADAMW())


@ranks(2)
def test_a_peer_that_has_replaced_its_state_is_noticed():
    job = compare(partition="tensors")
    if rank() == 0:
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
    job.opt.state = collections.defaultdict(dict)
    dist.barrier()
    assert not job.opt.state_dict()["state"]


@ranks(2, timeout=20)
def test_equal_edits_need_no_barrier_where_one_rank_lacks_a_parameter():
    job = compare(optimizer=ADAMW(), partition="tensors")
    for entry in filter(None, job.opt.state.values()):
        entry["exp_avg"].zero_()
    if entry := job.opt.state[job.module[4].bias]:
        entry["exp_avg_sq"].zero_()
    assert not job.opt.state_dict()["state"][5]["exp_avg_sq"].any()


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@pytest.mark.parametrize("edits_its_own", [False, True])
@ranks(2, timeout=30)
def test_a_peer_is_slow_to_edit_what_the_saving_rank_does_not_hold(partition, edits_its_own):
    job = compare(optimizer=ADAMW(), partition=partition)
    params = list(job.module.parameters())
    held = torch.tensor([bool(job.opt.state.get(p)) for p in params], device="cpu").int()
    dist.broadcast(held, 0)
    last = held.tolist().index(0)
    exposure._SETTLE_SECONDS = 0.1

    def reset(chosen):
        for entry in filter(None, map(job.opt.state.get, chosen)):
            entry["exp_avg"].zero_()

    reset((params[:last] + params[last + 1 :]) * edits_its_own)
    time.sleep(0.6 * rank())
    reset([params[last]])
    if rank() == 0 and edits_its_own:
        with pytest.warns(UserWarning, match=UNDATED):
            assert not job.opt.state_dict()["state"][last]["exp_avg"].any()
    elif rank() == 0:  # for all that it can tell, the edit comes after the save
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
    dist.barrier()


@pytest.mark.parametrize("then", ["barrier", "save"])
@pytest.mark.parametrize("barrier_first", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
@ranks(2, timeout=30)
def test_edits_after_a_save_to_what_the_saving_rank_does_not_hold(in_place, barrier_first, then):
    """Each rank makes one edit to each value, so the counts agree."""
    job = compare(optimizer=ADAMW(), partition="tensors")

    def reset(name):
        for entry in filter(None, job.opt.state.values()):
            entry[name] = entry[name].zero_() if in_place else torch.zeros_like(entry[name])

    reset("exp_avg")
    if barrier_first:
        dist.barrier()
    if rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
    reset("exp_avg_sq")
    if then == "save":
        try:
            job.opt.state_dict()
        except RuntimeError as error:  # its peer has edited meanwhile
            assert rank() == 1 and "rank 0 has made other edits" in str(error)
    dist.barrier()
    assert not any(e["exp_avg_sq"].any() for e in job.opt.state_dict()["state"].values())


@ranks(2, timeout=30)
def test_a_save_from_inside_the_loop_that_edits_warns():
    job = compare(optimizer=ADAMW(), partition="tensors")
    for name in ("exp_avg", "exp_avg_sq"):
        for entry in filter(None, job.opt.state.values()):
            entry[name].zero_()
        if rank() == 0 and name == "exp_avg":
            with pytest.warns(UserWarning, match=UNDATED):
                job.opt.state_dict()
    dist.barrier()


@ranks(2, timeout=30)
def test_reading_state_after_a_save_is_no_edit():
    job = compare(optimizer=ADAMW(), partition="tensors")
    for tensor in moments(job):
        tensor.zero_()
    if rank() == 0:
        with pytest.warns(UserWarning, match=UNDATED):
            assert not any(e["exp_avg"].any() for e in job.opt.state_dict()["state"].values())
    assert not any(tensor.any() for tensor in moments(job))
    dist.barrier()


@ranks(2, timeout=30)
def test_a_peer_that_never_reaches_the_edits_in_time(tmp_path):
    job = compare(optimizer=ADAMW(), partition="tensors")
    exposure._SETTLE_SECONDS, exposure._CATCH_UP_SECONDS = 0.1, 0.5
    while rank() and not (tmp_path / "tried").exists():
        time.sleep(0.01)
    for tensor in moments(job):
        tensor.zero_()
    if rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
        (tmp_path / "tried").touch()
    dist.barrier()


@ranks(2, simulated=True, timeout=60)
def test_edits_that_are_known_to_come_before_a_save_are_silent():
    first, second = jobs = [compare(optimizer=ADAMW(), partition="tensors") for _ in range(2)]
    warnings.simplefilter("error")

    def all_save():
        time.sleep(0.1 * rank())
        first.opt.state_dict()
        time.sleep(0.1 * (1 - rank()))
        second.opt.state_dict()

    for between in (dist.barrier, all_save):
        for job in jobs:
            train(job, 1)
        for tensor in moments(first) + moments(second):
            tensor.zero_()
        between()
        if rank() == 0:
            assert not any(e["exp_avg"].any() for e in first.opt.state_dict()["state"].values())
        dist.barrier()

    train(first, 1)
    for entry in first.opt.state.values():
        entry.update({name: value.cpu() for name, value in entry.items()})
    assert rank() or all(e["exp_avg"].any() for e in first.opt.state_dict()["state"].values())
    dist.barrier()


@ranks(2, timeout=30)
def test_a_peer_that_may_still_be_editing_is_not_waited_for_forever(tmp_path):
    job = compare(optimizer=ADAMW(), partition="tensors")
    exposure._SETTLE_SECONDS, exposure._CATCH_UP_SECONDS = 0.1, 1.0
    for edits in (False, True):
        for tensor in moments(job) * edits:
            tensor.zero_()
        if rank() == 0:
            with pytest.warns(UserWarning, match="waited 1 s for rank 1 to finish.*barrier"):
                assert len(job.opt.state_dict()["state"]) == len([*job.module.parameters()])
            (tmp_path / str(edits)).touch()
        while not (tmp_path / str(edits)).exists():
            time.sleep(0.01)
        dist.barrier()


@ranks(2)
def test_what_is_computed_from_a_step_count_is_a_plain_tensor():
    """torch.compile would not trace a subclass."""
    job = compare(optimizer=ADAMW())
    step = next(filter(None, job.opt.state.values()))["step"]
    assert type(torch.clamp(step / 10, max=1)) is torch.Tensor


@pytest.mark.skipif(not ON_GPU, reason="only CUDA lets .data move to the host")
@ranks(2)
def test_a_peer_that_offloads_its_state_has_not_edited_it():
    job = compare()
    expected = job.opt.state_dict()
    dist.barrier()
    if rank() == 0:
        time.sleep(0.3)
        assert_same(job.opt.state_dict(), expected)
    for entry in job.opt.state.values():
        for tensor in entry.values():
            tensor.data = tensor.cpu()
    dist.barrier()


@ranks(2)
def test_state_is_read_in_inference_mode():
    job = compare(optimizer=ADAMW())
    with torch.inference_mode():
        for tensor in moments(job):
            assert (tensor.abs().add_(1) >= 1).all()
    train(job, 1)


@pytest.mark.parametrize("saved_before", [False, True])
@ranks(2, timeout=30)
def test_a_late_peer_that_has_not_used_its_state_or_has_just_saved(saved_before):
    params, optimizer = one_tensor_each()
    exposure._SETTLE_SECONDS = 0.1
    if saved_before:
        assert optimizer.state
        dist.barrier()
        optimizer.state_dict()
    time.sleep(0.8 * rank())
    if entry := optimizer.state[params[1]]:
        assert rank() == 1
        entry["exp_avg"].zero_()
    if rank() == 0:
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            optimizer.state_dict()
    dist.barrier()


@pytest.mark.parametrize("partition", ["elements", "tensors"])
@ranks(2, timeout=30)
def test_work_that_leaves_the_saved_state_alone_is_no_edit(partition):
    job, other = (compare(optimizer=ADAMW(), partition=partition) for _ in range(2))
    warnings.simplefilter("error")
    for tensor in moments(job):
        tensor.zero_()
    dist.barrier()
    assert job.opt.state
    if rank() == 0:
        assert not any(e["exp_avg"].any() for e in job.opt.state_dict()["state"].values())
    for tensor in moments(job):
        tensor.sqrt().add_(1)
    for tensor in moments(other):
        tensor.zero_()
    dist.barrier()


@ranks(2, timeout=30)
def test_a_peer_that_edits_a_replaced_tensor_is_noticed():
    job = compare(optimizer=SGD())
    for entry in filter(None, job.opt.state.values()):
        entry["momentum_buffer"] = torch.ones(entry["momentum_buffer"].shape)
    dist.barrier()
    if rank() == 0:
        time.sleep(0.3)
        with pytest.raises(RuntimeError, match="rank 1 has made other edits"):
            job.opt.state_dict()
    for tensor in moments(job):
        tensor.zero_()
    dist.barrier()
