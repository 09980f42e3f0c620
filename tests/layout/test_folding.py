import itertools

import pytest
import torch

from zero1_optim.layout.folding import Fingerprints, folded, word_grid

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64]


def fingerprints(*batches):
    found = Fingerprints()
    for batch in batches:
        found.add([word_grid(tensor) for tensor in batch])
    return found.result().tolist()


def noise(count, dtype):
    values = torch.randn(count, generator=torch.Generator().manual_seed(count))
    return (values.abs() * 50 if dtype is torch.uint8 else values).to(dtype)


def edits(tensor):
    """Of the first and the last elements, and of some in between."""
    count = len(tensor)
    places = sorted({0, 1, 3, 7, count // 3, count // 2, count - 2, count - 1} & {*range(count)})
    for place in places:
        (changed := tensor.clone())[place] += 9
        yield changed
    for pair in map(list, itertools.combinations(places, 2)):
        (swapped := tensor.clone())[pair] = tensor[pair[::-1]]
        (negated := tensor.clone())[pair] = -tensor[pair]
        yield from (edited for edited in (swapped, negated) if not torch.equal(edited, tensor))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("count", [1, 15, 16, 70_001, 1 << 18])
def test_a_fingerprint_follows_each_element_and_its_place(count, dtype):
    tensor = noise(count, dtype)
    same = fingerprints([tensor])
    assert fingerprints([torch.cat([tensor[:1], tensor])[1:]]) == same
    assert fingerprints([tensor.repeat_interleave(2)[::2]]) == same
    assert all(fingerprints([edited]) != same for edited in edits(tensor))


@pytest.mark.parametrize("width", [200, 256, 300, 512, 768, 1024])
def test_changes_of_sign_alone_do_not_cancel(width):
    tensor = noise(width**2, torch.float32).view(width, width)
    same = fingerprints([tensor])
    for start, step in [(1, 2), (1, 4), (3, 8), (1, width)]:
        (edited := tensor.clone())[:, start::step] *= -1
        assert fingerprints([edited]) != same
    assert fingerprints([-tensor.double()]) != fingerprints([tensor.double()])


def test_strides_make_no_difference():
    tensor = noise(1 << 16, torch.complex64).mul(1j).view(16, 16, 16, 16)
    last = tensor.contiguous(memory_format=torch.channels_last)
    conjugated = tensor.conj().resolve_conj().conj()
    assert fingerprints([tensor]) == fingerprints([last]) == fingerprints([conjugated])
    assert all(torch.equal(folded([tensor]), folded([other])) for other in (last, conjugated))


def test_the_first_fingerprint_that_differs_is_that_of_the_edited_tensor():
    tensors = [noise(1 + 263 * n, DTYPES[n % 3]) for n in range(150)]
    before = fingerprints(tensors[:3], tensors[3:])
    for number in (0, 2, 3, 66, 67, 149):
        edited = [tensor.clone() for tensor in tensors]
        edited[number][-1] += 9
        after = fingerprints(edited[:3], edited[3:])
        assert [a == b for a, b in zip(before, after, strict=True)].index(False) == number


def test_tensors_may_be_written_once_they_are_added():
    tensor, found = noise(10, torch.float32), Fingerprints()
    expected, bits = fingerprints([tensor]), tensor.clone()
    found.add([word_grid(tensor)])
    tensor.zero_()
    assert found.result().tolist() == expected
    found.add([word_grid(bits)])
    assert found.result()[1:].tolist() == expected and torch.equal(bits, noise(10, torch.float32))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("count", [1, 15, 1200, 1201, 401 * 64])
def test_folded_sums_take_in_each_element_and_its_place(count, dtype):
    tensor = noise(count, dtype)
    table = folded([tensor, tensor[:0], *edits(tensor)])
    assert table.shape[1] <= 1200 and not table[1].any()
    assert not (table[2:] == table[0]).all(1).any()
