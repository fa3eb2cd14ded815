import pytest
import torch
from helpers import TOLERANCES, assert_agrees

import keel


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_gathers_agree_with_indexing(device, dtype):
    rows, cols = torch.randint(-6, 6, (5, 1)), torch.randint(-8, 8, (30,))
    here, matrix = (rows.to(device), cols.to(device)), [torch.randn(6, 8)]
    ours = [
        lambda m: keel.gather_pairs(m, *here, wrap_negative=True),
        lambda m: keel.gather_rows(m, here[0].int(), wrap_negative=True),
    ]
    for mine, theirs in zip(ours, [lambda m: m[rows, cols], lambda m: m[rows]], strict=True):
        assert_agrees(mine, theirs, matrix, dtype, device)


def test_a_bad_index_is_named(device):
    rows, cols = torch.tensor([[0], [4]], device=device)
    with pytest.raises(keel.OutOfRangeError, match=r"cols\[0\] = 4 is outside \[0, 4\).*\[3, 4\]"):
        keel.gather_pairs(torch.zeros(3, 4, device=device), rows, cols)
        keel.check()


def test_too_many_pairs_are_refused(device):
    with pytest.raises(MemoryError, match="999999000000 pairs"):
        keel.all_pairs(torch.arange(10**6, device=device))


def test_an_empty_batch_has_no_loss(device):
    x = torch.zeros(0, 4, device=device, requires_grad=True)
    y = torch.zeros(0, dtype=torch.int64, device=device)
    loss = keel.contrastive_loss(x, y) + keel.triplet_margin_loss(x, y)
    loss.backward()
    assert loss.item() == 0
    assert x.grad.shape == (0, 4)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.uint64]
)
def test_indices_of_any_integer_type(device, dtype):
    x, i = torch.randn(4, 5, device=device), torch.tensor([3, 0, 2], device=device)
    narrow = i.to(dtype)
    assert torch.equal(keel.gather_pairs(x, narrow, narrow), x[i, i])
    assert torch.equal(keel.gather_rows(x, narrow), x[i])
    assert torch.equal(
        keel.pair_distances(x, x, narrow, i.flip(0)), keel.pair_distances(x, x, i, i.flip(0))
    )
    assert keel.triplet_margin_loss_from_triplets(x, [narrow] * 3).item() == pytest.approx(0.05)


def test_a_lookup_of_rows_is_not_blamed_on_sharding(device):
    with pytest.raises(keel.OutOfRangeError, match=r"rows\[0\] = 50") as caught:
        keel.gather_rows(torch.zeros(50, 4, device=device), torch.tensor([50], device=device))
        keel.check()
    assert "batch" not in str(caught.value)
