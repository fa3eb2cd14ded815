"""Against pytorch-metric-learning."""

import pytest
import torch
from helpers import TOLERANCES, assert_agrees

import keel

pytest.importorskip("pytorch_metric_learning")
from pytorch_metric_learning import distances, losses, miners
from pytorch_metric_learning.utils import indexing

METRICS = ["l2", "squared_l2", "dot"]
# Several classes, one class, all classes distinct, and one row.
LABELS = [
    torch.arange(24) % 5 * 2**40,
    torch.zeros(9).long(),
    torch.arange(9),
    torch.ones(1).long(),
]


def peer_distance(metric, normalize):
    if metric == "dot":
        return distances.DotProductSimilarity(normalize_embeddings=normalize)
    return distances.LpDistance(normalize_embeddings=normalize, power=1 if metric == "l2" else 2)


@pytest.mark.parametrize("labels", [*LABELS, torch.zeros(0).long()])
def test_lists_are_the_peers(device, labels):
    ours = keel.all_pairs(labels.to(device)) + keel.all_triplets(labels.to(device))
    theirs = (*indexing.get_all_pairs_indices(labels), *indexing.get_all_triplets_indices(labels))
    assert [x.tolist() for x in ours] == [x.tolist() for x in theirs]


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("metric", METRICS)
def test_distances_agree_with_the_peer(device, metric, normalize):
    rows, cols = torch.randint(7, (40,)), torch.randint(5, (40,))
    here = rows.to(device), cols.to(device)
    assert_agrees(
        lambda a, b: keel.pair_distances(a, b, *here, metric=metric, normalize=normalize),
        lambda a, b: peer_distance(metric, normalize)(a, b)[rows, cols],
        [torch.randn(7, 33), torch.randn(5, 33)],
        device=device,
    )


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("metric", METRICS)
def test_losses_agree_with_the_peer(device, metric, normalize, labels):
    distance, options = peer_distance(metric, normalize), {"metric": metric, "normalize": normalize}
    margins = {"pos_margin": 0.8, "neg_margin": 0.1} if metric == "dot" else {"neg_margin": 1.4}
    contrastive = losses.ContrastiveLoss(**margins, distance=distance)
    triplet = losses.TripletMarginLoss(0.2, distance=distance)
    y = labels.to(device)
    cases = [
        (
            lambda x: keel.ContrastiveLoss(**margins, **options)(x, y),
            lambda x: contrastive(x, labels),
        ),
        (
            lambda x: keel.contrastive_loss_from_pairs(x, keel.all_pairs(y), **margins, **options),
            lambda x: contrastive(x, labels),
        ),
        (lambda x: keel.TripletMarginLoss(0.2, **options)(x, y), lambda x: triplet(x, labels)),
        (
            lambda x: keel.triplet_margin_loss_from_triplets(
                x, keel.all_triplets(y), margin=0.2, **options
            ),
            lambda x: triplet(x, labels),
        ),
        (
            lambda x: keel.triplet_margin_loss(x, y, margin=0.2, mining="batch_hard", **options),
            lambda x: triplet(x, labels, miners.BatchHardMiner(distance=distance)(x, labels)),
        ),
    ]
    for dtype in TOLERANCES:
        for ours, theirs in cases:
            assert_agrees(ours, theirs, [torch.randn(len(labels), 12) / 3], dtype, device)


@pytest.mark.parametrize("metric", METRICS)
def test_learnt_margins_get_their_gradients(device, metric):
    x, y = (
        torch.randn(12, 5, dtype=torch.float64, device=device),
        torch.arange(12, device=device) % 3,
    )
    margins = [
        torch.tensor(m, dtype=x.dtype, device=device, requires_grad=True) for m in (0.3, [0.9])
    ]
    for loss in (
        lambda a, b: keel.contrastive_loss(x, y, pos_margin=a, neg_margin=b, metric=metric),
        lambda a, b: keel.triplet_margin_loss(x, y, margin=a * b, metric=metric),
        lambda a, b: keel.contrastive_loss(x, y, pos_margin=a + 9, neg_margin=b - 9, metric=metric),
    ):
        assert torch.autograd.gradcheck(loss, margins)


def test_rows_whose_squares_overflow_are_normalised(device):
    x, y = torch.tensor([[3e19, 0], [0, 4e19]], device=device), torch.tensor([0, 0], device=device)
    assert keel.contrastive_loss(x, y).item() == pytest.approx(2**0.5)
    assert keel.contrastive_loss(x.double() * 1e280, y).item() == pytest.approx(2**0.5)


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_wide_clustered_rows_are_summed_in_blocks(device, noise):
    y = torch.arange(8) % 2
    x = (torch.randn(2, 65536).sign()[y] + noise * torch.randn(8, 65536).sign()).float()
    got, want = (
        keel.contrastive_loss(x.to(device), y.to(device)),
        losses.ContrastiveLoss()(x.double(), y),
    )
    assert got.item() == pytest.approx(want.item(), rel=1e-5)
