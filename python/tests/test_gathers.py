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
