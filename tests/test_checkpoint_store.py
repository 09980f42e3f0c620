import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from benchmarks.memory import PeakMeter, can_measure
from tests.harness import run
from zero1_optim.checkpoint.store import Store, write

GRID = torch.arange(24.0).view(1, 2, 3, 4)
TENSORS = {
    "scalar": torch.tensor(3),
    "empty": torch.ones(0, 3),
    "slice": GRID.view(-1)[5:9],
    "expanded": torch.ones(1).expand(4),
    "channels_last": GRID.contiguous(memory_format=torch.channels_last),
    "conjugate": torch.complex(GRID, GRID).conj(),
    "negated": torch.complex(GRID, GRID).conj().imag,
    "parameter": torch.nn.Parameter(GRID.bfloat16()),
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_plain_and_compact(name, tmp_path):
    write(tmp_path, TENSORS)
    read = Store(tmp_path).read(name)
    torch.testing.assert_close(read, TENSORS[name].detach(), rtol=0, atol=0)
    assert type(read) is torch.Tensor and read.is_contiguous()
    assert not (read.is_conj() or read.is_neg() or read.requires_grad)
    assert read.untyped_storage().nbytes() == read.nbytes


def test_a_reader_may_fill_a_tensor_through_views(tmp_path, monkeypatch):
    """Torch does not promise how its reader fills a tensor."""

    def read_data(self, plan, planner):
        (item,) = plan.items
        for row, values in zip(planner.resolve_tensor(item).detach()[0], GRID[0]):
            row.copy_(values)
        future = torch.futures.Future()
        future.set_result(None)
        return future

    write(tmp_path, {"grid": GRID})
    monkeypatch.setattr(FileSystemReader, "read_data", read_data)
    assert torch.equal(Store(tmp_path).read("grid"), GRID)


@pytest.mark.skipif(not can_measure("cpu"), reason="needs Linux with glibc")
def test_a_tensor_is_in_memory_once_while_it_is_read(tmp_path):
    write(tmp_path, {"small": torch.ones(4), "large": torch.ones(1 << 23)})

    def copies():
        store = Store(tmp_path)
        store.read("small")  # loads the code
        meter = PeakMeter(torch.device("cpu"))
        large = store.read("large")
        return meter.take() / large.nbytes

    assert run(1, copies) == [pytest.approx(1, abs=0.2)]
