"""Properties of the layout."""

from hypothesis import given, settings
from hypothesis import strategies as st

from zero1_optim.layout.plan import ALIGNMENT, Spec, part_numel
from zero1_optim.layout.plan import make_plan as plan_of


def make_plan(specs, world_size, partition, bucket_bytes):
    specs = [spec._replace(divisible=partition == "elements") for spec in specs]
    return plan_of(specs, world_size, bucket_bytes)


SPECS = st.lists(
    st.builds(
        lambda numel, itemsize, trainable: Spec(numel, itemsize, f"{itemsize} bytes", trainable),
        st.integers(0, 20) | st.integers(0, 3000),
        st.sampled_from([2, 4]),
        st.booleans(),
    ),
    min_size=1,
    max_size=12,
)
plans = given(SPECS, st.integers(1, 9), st.integers(1, 6000))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@seeded
@plans
def test_every_element_is_owned_once(specs, world_size, bucket_bytes):
    for partition in ("elements", "tensors"):
        plan = make_plan(specs, world_size, partition, bucket_bytes)
        assert sorted(plan.order) == list(range(len(plan.buckets)))
        parts = [plan.parts(rank) for rank in range(world_size)]
        for param, spec in enumerate(specs):
            pieces = plan.pieces(param)
            assert [p.start for p in pieces] + [spec.numel] == [0] + [p.stop for p in pieces]
            assert sorted(p for part in parts for p in part.get(param, ())) == sorted(pieces)
            assert partition == "elements" or len({piece.rank for piece in pieces}) == 1
        for part in (part for owned in parts for part in owned.values()):
            assert [p.part_offset for p in part] == [part_numel(part[:i]) for i in range(len(part))]


@seeded
@plans
def test_shards_are_equal_aligned_and_bounded(specs, world_size, bucket_bytes):
    plan = make_plan(specs, world_size, "elements", bucket_bytes)
    least = world_size * ALIGNMENT
    for bucket in plan.buckets:
        members = {specs[span.param]._replace(numel=0) for span in bucket.spans}
        assert len(members) == 1
        assert bucket.shard_numel % ALIGNMENT == 0
        assert 0 <= bucket.shard_numel * world_size - bucket.numel < least
        assert bucket.numel <= max(bucket_bytes // members.pop().itemsize, least)
    owned = [sum(map(part_numel, plan.parts(rank).values())) for rank in range(world_size)]
    padding = sum(b.shard_numel * world_size - b.numel for b in plan.buckets)
    assert max(owned) - min(owned) <= padding


def test_large_cpu_buckets_are_dealt_out_whole_while_the_owner_has_room():
    specs = [Spec(2**20, 4)] * 10 + [Spec(2**18, 4)] * 8

    def owners(world_size, on_cpu=True):
        here = [spec._replace(on_cpu=on_cpu) for spec in specs]
        return [bucket.owner for bucket in make_plan(here, world_size, "elements", 2**22).buckets]

    assert owners(4) == [0, 1, 2, 3] * 4 + [None] * 2
    assert owners(8) == [*range(8)] + [None] * 10
    assert set(owners(4, on_cpu=False)) == {None}


@seeded
@plans
def test_whole_tensors_are_balanced_by_trainable_size(specs, world_size, bucket_bytes):
    plan = make_plan(specs, world_size, "tensors", bucket_bytes)
    sizes = [spec.numel * spec.itemsize * spec.trainable for spec in specs]
    loads = [sum(sizes[param] for param in plan.parts(rank)) for rank in range(world_size)]
    assert max(loads) - min(loads) <= max(sizes)


def test_the_first_guess_sends_a_group_of_biases_after_the_weights():
    specs = [Spec(1000, 4, group=0)] * 6 + [Spec(10, 4, group=1)] * 6
    plan = make_plan(specs, 2, "elements", 4096)
    assert [plan.buckets[n].spans[0].param for n in plan.order][:5] == [5, 4, 3, 2, 1]


def test_seven_billion_parameters_on_1024_ranks_are_balanced():
    layer = [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2
    numels = [32000 * 4096, *layer * 32, 4096, 32000 * 4096]
    plan = make_plan([Spec(n, 2, on_cpu=False) for n in numels], 1024, "elements", 2**23)
    owned = [sum(map(part_numel, plan.parts(rank).values())) for rank in (0, 1, 511, 1022, 1023)]
    assert all(abs(count * 1024 / sum(numels) - 1) < 0.01 for count in owned)
