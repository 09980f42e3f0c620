import os
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.memory import PeakMeter, can_measure
from tests.harness import SIMULATED, ranks, run
from zero1_optim import ShardedAdamW, load_checkpoint, save_checkpoint
from zero1_optim.checkpoint import store as store_module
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


def opened(folder):
    return Store(folder, os.listdir(folder))


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_comes_back_plain_and_compact(name, tmp_path):
    write(tmp_path, TENSORS)
    read = opened(tmp_path).read(name)
    torch.testing.assert_close(read, TENSORS[name].detach(), rtol=0, atol=0)
    assert type(read) is torch.Tensor and read.is_contiguous()
    assert not (read.is_conj() or read.is_neg() or read.requires_grad)
    assert read.untyped_storage().nbytes() == read.nbytes


@pytest.mark.skipif(not can_measure("cpu"), reason="needs Linux with glibc")
def test_a_tensor_is_in_memory_once_while_it_is_read(tmp_path):
    write(tmp_path, {"small": torch.ones(4), "large": torch.ones(1 << 23)})

    def copies():
        store = opened(tmp_path)
        store.read("small")  # loads the code
        meter = PeakMeter(torch.device("cpu"))
        large = store.read("large")
        return meter.take() / large.nbytes

    assert run(1, copies) == [pytest.approx(1, abs=0.2)]


class HostCopies(TorchDispatchMode):
    """The most bytes that copies on the host have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default):
            if result.is_cpu:
                self._storages.append(weakref.ref(result.untyped_storage()))
                alive = [ref() for ref in self._storages]
                self.peak = max(self.peak, sum(s.nbytes() for s in alive if s is not None))
        return result


@pytest.mark.parametrize("limit, peak", [(1000, 4096), (8192, 8192), (15000, 12288)])
@ranks(2, backend=SIMULATED)
def test_a_save_holds_few_copies_on_the_host(limit, peak, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(12)))
        optimizer = ShardedAdamW(model.parameters(), partition="tensors")
        model(torch.ones(1, 32)).sum().backward()
        optimizer.step()
        return model, optimizer

    def values(model, optimizer):
        state = [value for part in optimizer.local_state().values() for value in part.values()]
        return [value.tolist() for value in (*model.parameters(), *state)]

    store_module._COPY_BYTES = limit
    saved, loaded = build(0), build(1)
    with HostCopies() as copies:
        save_checkpoint(tmp_path, *saved)
    assert copies.peak == peak
    load_checkpoint(tmp_path, *loaded)
    assert values(*loaded) == values(*saved)


@pytest.mark.parametrize("views, peak, files", [(False, 0, 1), (True, 800, 3)])
def test_on_the_cpu_only_views_are_copied(views, peak, files, tmp_path, monkeypatch):
    kept, save = [], torch.save

    def save_and_keep(tensor, file):  # as some versions of torch do
        kept.append(tensor.untyped_storage())
        save(tensor, file)

    monkeypatch.setattr(torch, "save", save_and_keep)
    monkeypatch.setattr(store_module, "_COPY_BYTES", 800)
    rows = torch.arange(600.0).view(6, 100)
    values = {str(n): row if views else row.clone() for n, row in enumerate(rows)}
    with HostCopies() as copies:
        write(tmp_path, values)
    assert (copies.peak, len(list(tmp_path.glob("*.distcp")))) == (peak, files)
    assert all(torch.equal(opened(tmp_path).read(name), row) for name, row in values.items())
