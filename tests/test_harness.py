import time

import pytest
import torch
import torch.distributed as dist

from tests.harness import ranks, run


@pytest.mark.parametrize("value", [3])
@ranks(1, 3)
def test_body_runs_on_every_rank(value):
    total = torch.tensor(value)
    dist.all_reduce(total)
    assert total == value * dist.get_world_size()


def test_a_failure_shows_the_traceback_of_its_rank():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 0: exit code 1.*ZeroDivisionError"):
        run(2, lambda: 1 / dist.get_rank())


def test_a_hang_shows_where_each_rank_stands():
    def stand_still():
        time.sleep(60)

    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 0: hung.*stand_still"):
        run(1, stand_still, timeout=3)
