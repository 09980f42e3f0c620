"""``summary()`` tells a user whose gradients someone else averages what switching would gain."""

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from tests.harness import ranks
from tests.reference import mlp
from zero1_optim import ShardedAdamW


@ranks(2)
def test_the_gain_of_switching():
    def last_line(model, **options):
        return ShardedAdamW(model.parameters(), **options).summary().splitlines()[-1]

    def gain(model_sizes):
        freed = int(model_sizes * sum(p.nbytes for p in mlp().parameters()))
        return (
            f'grad_sync="reduce_scatter" would send a third less and free about {freed:,} bytes '
            "on each rank"
        )

    assert last_line(DistributedDataParallel(mlp())) == gain(1.5)  # DDP's buckets, and a half
    assert last_line(DistributedDataParallel(mlp(), gradient_as_bucket_view=True)) == gain(0.5)
    assert last_line(mlp(), grad_sync="external").startswith(f"{gain(0.5)}, in place of your own")
    hooked = DistributedDataParallel(mlp())
    hooked.register_comm_hook(None, allreduce_hook)
    assert "must keep averaging: it has a communication hook" in last_line(hooked)
    assert "would" not in last_line(DistributedDataParallel(mlp()), grad_sync="reduce_scatter")
    assert "would" not in last_line(mlp())
