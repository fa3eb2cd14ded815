import random

import pytest
import torch
import torch.nn.functional as F
from helpers import TOLERANCES, assert_agrees

import keel


def shifted(image, dy, dx):
    height, width = image.shape[2:]
    pad = max(abs(dy), abs(dx))
    return F.pad(image, [pad] * 4)[..., pad + dy : pad + dy + height, pad + dx : pad + dx + width]


def sampler(a, b, kernel, patch, stride, padding, dilation, step):
    """The definition, with PyTorch's convolution for the window."""
    ys, xs = ([(i - (n - 1) // 2) * q for i in range(n)] for n, q in zip(patch, step, strict=True))
    products = torch.stack([(a * shifted(b, dy, dx)).sum(1) for dy in ys for dx in xs], 1)
    box = a.new_ones(1, 1, *kernel)
    sums = F.conv2d(products.flatten(0, 1)[:, None], box, None, stride, padding, dilation)
    return sums.view(len(a), *patch, *sums.shape[2:])


@pytest.mark.parametrize("seed", range(24))
def test_random_settings_agree_with_pytorch(device, seed):
    rng = random.Random(seed)
    ranges = [(1, 3), (1, 6), (1, 2), (0, 2), (1, 2), (1, 3)]
    settings = [(rng.randint(*limits), rng.randint(*limits)) for limits in ranges]
    if seed % 2:
        settings[0], settings[2], settings[3] = (1, 1), (1, 1), (0, 0)
    inputs = list(torch.randn(2, 2, rng.randint(1, 20), 7, rng.randint(5, 24)))
    inputs[0] = inputs[0].to(memory_format=rng.choice([torch.channels_last, torch.preserve_format]))
    assert_agrees(
        keel.SpatialCorrelationSampler(*settings, scale=0.5),
        lambda a, b: 0.5 * sampler(a, b, *settings),
        inputs,
        rng.choice(list(TOLERANCES)),
        device,
    )


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_stereo_agrees_with_pytorch(device, dtype):
    def theirs(left, right):
        products = torch.stack([left * shifted(right, 0, -d) for d in range(12)], 2)
        return products.unflatten(1, (3, 4)).mean(2)

    assert_agrees(keel.StereoCorrelation(12, 3), theirs, torch.randn(2, 2, 12, 3, 9), dtype, device)


def test_wrong_arguments(device):
    x = torch.ones(1, 2, 3, 3, device=device)
    for error, message, arguments in [
        (TypeError, "input1 has dtype uint8", (x.byte(), x.byte())),
        (ValueError, "input2 has shape", (x, x[..., :2])),
        (ValueError, r"expected \[B, C, H, W\]", (x[0], x[0])),
        (ValueError, "span 5 pixels", (x, x, 5)),
        (ValueError, "patch_size is -1", (x, x, 1, -1)),
        (ValueError, "patch_size is 2147483648", (x, x, 1, 2**31)),
        (ValueError, "dilation is 0", (x, x, 2, 1, 1, 0, 0)),
        (ValueError, "stride is 0", (x, x, 1, 1, 0)),
        (TypeError, "patch_size is", (x, x, 1, (1, 2, 3))),
    ]:
        with pytest.raises(error, match=message):
            keel.spatial_correlation_sample(*arguments)
    with pytest.raises(ValueError, match="groups is 3"):
        keel.stereo_correlation(x, x, 2, 3)
    for bad in (x[..., :2], x.double(), x.to("meta"), x.cpu().to_sparse(), None):
        with pytest.raises((TypeError, ValueError), match=r"^right "):
            keel.stereo_correlation(x, bad, 2)


def test_a_single_tap_takes_a_dilation_of_0(device):
    a, b = torch.randn(2, 1, 3, 4, 5, device=device)
    volumes = [keel.spatial_correlation_sample(a, b, 1, 3, dilation=d) for d in (0, 1)]
    assert torch.equal(*volumes)


def test_a_huge_window_costs_only_its_taps_in_the_image(device):
    a = torch.ones(1, 1, 5, 6, device=device, requires_grad=True)
    volume = keel.spatial_correlation_sample(a, a.detach(), 2**28 - 1, padding=2**27)
    assert volume.shape == (1, 1, 1, 7, 8)
    assert (volume == 30).all()
    assert (torch.autograd.grad(volume.sum(), a)[0] == 56).all()


@pytest.mark.parametrize("channels", [4096, 1000])
def test_many_channels_are_summed_in_blocks(device, channels):
    x = torch.full((1, channels, 2, 8), 0.3)
    volume = keel.spatial_correlation_sample(x.to(device), x.to(device), patch_size=3)
    want = channels * x[0, 0, 0, 0].item() ** 2
    assert volume[0, 1, 1].flatten().tolist() == pytest.approx([want] * 16, rel=1e-6)


@pytest.mark.parametrize("shape", [(2, 3, 70, 1), (1, 2, 40, 3)])
def test_tall_images(device, shape):
    settings = [(2, 1), (5, 3), (1, 1), (1, 0), (1, 1), (2, 1)]
    ours, inputs = keel.SpatialCorrelationSampler(*settings), torch.randn(2, *shape)
    assert_agrees(ours, lambda a, b: sampler(a, b, *settings), inputs, torch.float32, device)


def test_a_large_batch_of_tiny_images():
    settings = [(1, 1), (3, 3), (1, 1), (0, 0), (1, 1), (1, 1)]
    ours, inputs = keel.SpatialCorrelationSampler(*settings), torch.randn(2, 1500, 64, 2, 2)
    assert_agrees(ours, lambda a, b: sampler(a, b, *settings), inputs, torch.float32)


def test_a_learnt_scale_gets_its_gradient(device):
    settings = [(1, 1), (3, 3), (1, 1), (0, 0), (1, 1), (1, 1)]
    assert_agrees(
        lambda a, b, scale: keel.spatial_correlation_sample(a, b, *settings, scale=scale),
        lambda a, b, scale: scale * sampler(a, b, *settings),
        [*torch.randn(2, 1, 4, 5, 6), torch.tensor(0.3)],
        device=device,
    )


class Volumes(torch.nn.Module):
    def forward(self, a, b):
        return (
            keel.spatial_correlation_sample(a, b, patch_size=(3, 4), dilation_patch=2, scale=0.5),
            keel.spatial_correlation_sample(a, b, (2, 3), 3, 2, 1, (2, 1)),
            keel.stereo_correlation(a, b, 5, 2),
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_gives_standard_operators(tmp_path, dynamo):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    path, (a, b, c, d) = str(tmp_path / "model.onnx"), torch.randn(4, 2, 4, 7, 9)
    torch.onnx.export(Volumes().eval(), (a, b), path, input_names=["a", "b"], dynamo=dynamo)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    got = runtime.InferenceSession(path).run(None, {"a": c.numpy(), "b": d.numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), Volumes()(c, d))
