"""Data that scikit-learn and scikit-image ship, against values computed in float64 by others."""

import pytest
import torch
import torch.nn.functional as F

import keel


@pytest.fixture(scope="module")
def digits():
    """UCI's handwritten digits (Alpaydin and Kaynak)."""
    return pytest.importorskip("sklearn.datasets").load_digits()


def test_pair_losses_of_the_digits(device, digits):
    """The values are pytorch-metric-learning's."""
    x, y = torch.tensor(digits.data).float().to(device), torch.tensor(digits.target).to(device)
    a1, p, a2, n = keel.all_pairs(y)
    assert (len(p), len(n)) == (321192, 2906220)
    values = [
        keel.pair_distances(x, x, a1, p, metric="dot").mean(),
        keel.pair_distances(x, x, a2, n, metric="dot").mean(),
        keel.contrastive_loss(x, y),
        keel.triplet_margin_loss(x[:256], y[:256]),
    ]
    want = [0.82076852, 0.67368896, 0.78556753, 0.10061784]
    assert [value.item() for value in values] == pytest.approx(want, abs=1e-5)


def test_cross_entropy_of_the_digits(device, digits):
    """The fit stops short of its optimum and so varies. PyTorch gives this one's exact values."""
    model = pytest.importorskip("sklearn.linear_model").LogisticRegression(max_iter=2000)
    model.fit(digits.data[:900], digits.target[:900])
    exact = torch.tensor(model.decision_function(digits.data)).float().double().requires_grad_()
    x, y = exact.detach().float().to(device).requires_grad_(), torch.tensor(digits.target)

    def figures(loss, x, y):
        value = loss(x, y)
        grad = torch.autograd.grad(value, x)[0]
        return [value.item(), grad.norm().item(), loss(x, y, label_smoothing=0.1).item()]

    got = figures(keel.cross_entropy, x, y.to(device))
    assert got == pytest.approx(figures(F.cross_entropy, exact, y), rel=1e-5)
    assert got == pytest.approx([0.16241585, 0.00551322, 1.80657020], rel=0.05)
    with pytest.raises(keel.OutOfRangeError, match=r"labels\[9\] = 9 .* 180 of 1797"):
        keel.cross_entropy(x[:, :9], y.to(device))
        keel.check()


def stereo_pair():
    """Middlebury 2014 "Motorcycle" (Scharstein et al.), reduced 4x, as normalised 5 x 5 patches."""
    skimage = pytest.importorskip("skimage")
    for image in skimage.data.stereo_motorcycle()[:2]:
        grey = F.avg_pool2d(torch.from_numpy(image.mean(2) / 255)[None, None], 4)
        columns = F.unfold(F.pad(grey, [2] * 4, "replicate"), 5).view(1, 25, *grey.shape[2:])
        yield F.normalize(columns - columns.mean(1, keepdim=True), dim=1).float()


@pytest.mark.parametrize(
    ("patch", "mean", "place", "value"),
    [
        (9, 0.07054870, (0, 2, 7, 60, 90), 0.61017885),
        ((1, 33), 0.15378449, (0, 0, 4, 60, 90), 0.95793002),
    ],
)
def test_correlation_of_the_stereo_pair(device, patch, mean, place, value):
    """The values are spatial_correlation_sampler's."""
    left, right = (image.to(device) for image in stereo_pair())
    volume = keel.spatial_correlation_sample(left, right, patch_size=patch).cpu()
    assert [volume.double().mean(), volume[place]] == pytest.approx([mean, value], abs=1e-6)
