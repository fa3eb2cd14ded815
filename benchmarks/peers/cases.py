"""The work that compare.py times, and each peer's way of doing it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import keel

Run = Callable[[], Tensor]
Function = Callable[..., Tensor]


@dataclass
class Case:
    name: str
    keel: Run
    peers: dict[str, Callable[[], Run]]  # Made late, since one may not be installed.
    yardsticks: dict[str, Run] = field(default_factory=dict)  # Timed, but computing something else.


def bind(function: Function, backward: bool, *inputs: Tensor) -> Run:
    """Returns the value, or with `backward` the first input's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs if x.is_floating_point()]
    upstream: list[Tensor] = []

    def both() -> Tensor:
        value = function(*leaves, *inputs[len(leaves) :])
        if not upstream:
            upstream.append(torch.ones_like(value))
        return torch.autograd.grad(value, leaves, upstream[0])[0]

    return both if backward else partial(function, *inputs)


def make_case(
    name: str,
    backward: bool,
    inputs: list[Tensor],
    ours: Function,
    peers: dict[str, Callable[[], Function]],
) -> Case:
    def late(make: Callable[[], Function]) -> Run:
        # Copies, because some peers overwrite their input.
        return bind(make(), backward, *(x.clone() for x in inputs))

    return Case(
        name, bind(ours, backward, *inputs), {n: partial(late, p) for n, p in peers.items()}
    )


def compiled(function: Function) -> Callable[[], Function]:
    def make() -> Function:
        torch.compiler.reset()  # Past eight shapes it would silently stop compiling.
        return torch.compile(function, dynamic=False)

    return make


def liger() -> Function:
    from liger_kernel.transformers import LigerCrossEntropyLoss

    return LigerCrossEntropyLoss()


def quack() -> Function:
    from quack.cross_entropy import cross_entropy

    return partial(cross_entropy, reduction="mean")


def cross_entropy(shape: list[int], name: str, backward: bool, **like: Any) -> Case:
    x = torch.randn(shape, **like)
    y = torch.randint(shape[1], [shape[0], *shape[2:]], device=x.device)
    peers: dict[str, Callable[[], Function]] = {"PyTorch": lambda: F.cross_entropy}
    peers["torch.compile"] = compiled(lambda x, y: F.cross_entropy(x, y))
    if x.is_cuda and len(shape) == 2:
        peers |= {"Liger": liger, "quack": quack}
    case = make_case(name, backward, [x, y], keel.cross_entropy, peers)
    if not backward:
        case.yardsticks["one read (torch.sum)"] = x.sum
    elif x.is_cuda:
        spare = x.clone()
        case.yardsticks["keel, one pass in place"] = lambda: keel.cross_entropy_with_grad(
            spare, y, inplace=True
        )[1]
    return case


def capped_cross_entropy(shape: list[int], name: str, backward: bool, **like: Any) -> Case:
    def plain(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(30 * torch.tanh(x / 30), y)

    x = 8 * torch.randn(shape, **like)
    y = torch.randint(shape[1], shape[:1], device=x.device)
    peers = {"PyTorch": lambda: plain, "torch.compile": compiled(plain)}
    case = make_case(name, backward, [x, y], partial(keel.cross_entropy, softcap=30), peers)
    uncapped = make_case(name, backward, [x, y], keel.cross_entropy, {})
    case.yardsticks["keel without the cap"] = uncapped.keel
    return case


def shift_multiply_sum(a: Tensor, b: Tensor, patch: int, step: int) -> Tensor:
    height, width = a.shape[2:]
    padded = F.pad(b, [patch // 2 * step] * 4)
    offsets = range(0, patch * step, step)
    planes = [
        (a * padded[..., y : y + height, x : x + width]).sum(1) for y in offsets for x in offsets
    ]
    return torch.stack(planes, 1).unflatten(1, (patch, patch))


def matmul_and_gather(a: Tensor, b: Tensor, patch: int, step: int) -> Tensor:
    """One batched matrix product for each row offset, and then its band."""
    height, width = a.shape[2:]
    left = a.permute(0, 2, 3, 1).contiguous()
    right = F.pad(b, [patch // 2 * step] * 4).permute(0, 2, 1, 3).contiguous()
    offsets = torch.arange(0, patch * step, step, device=a.device)
    band = (torch.arange(width, device=a.device)[:, None] + offsets).expand(len(a), height, -1, -1)
    rows = [(left @ right[:, y : y + height]).gather(3, band) for y in range(0, patch * step, step)]
    return torch.stack(rows, 1).permute(0, 1, 4, 2, 3)


def correlation(
    shape: list[int], patch: int, step: int, name: str, backward: bool, **like: Any
) -> Case:
    inputs = [torch.randn(shape, **like), torch.randn(shape, **like)]
    ours = partial(keel.spatial_correlation_sample, patch_size=patch, dilation_patch=step)
    peers: dict[str, Callable[[], Function]] = {
        "PyTorch, matmul and gather": lambda: partial(matmul_and_gather, patch=patch, step=step)
    }
    if patch <= 9 and not backward:
        peers["torch.compile"] = compiled(partial(shift_multiply_sum, patch=patch, step=step))
    elif inputs[0].is_cuda:
        peers["torch.compile"] = compiled(partial(matmul_and_gather, patch=patch, step=step))
    case = make_case(name, backward, inputs, ours, peers)
    if backward:
        case.yardsticks["keel, forward alone"] = partial(ours, *inputs)
    return case


def gather(side: int, pairs: int, name: str, backward: bool, **like: Any) -> Case:
    matrix = torch.randn(side, side, **like)
    rows, cols = torch.randint(side, (2, pairs), device=matrix.device)
    peers: dict[str, Callable[[], Function]] = {"PyTorch": lambda: lambda m, i, j: m[i, j]}
    if matrix.is_cuda:
        peers["torch.compile"] = compiled(lambda m, i, j: m[i, j])
    return make_case(name, backward, [matrix, rows, cols], keel.gather_pairs, peers)


def mean_of_positive(terms: Tensor) -> Tensor:
    return terms.sum() / (terms > 0).sum().clamp(min=1)


def distance_matrix(x: Tensor) -> Tensor:
    unit = F.normalize(x)
    return (2 - 2 * (unit @ unit.T).float()).clamp(min=1e-12).sqrt()


def dense_contrastive(x: Tensor, y: Tensor, neg_margin: float = 1.0) -> Tensor:
    d, same = distance_matrix(x), y[:, None] == y
    positive = same & ~torch.eye(len(y), dtype=torch.bool, device=y.device)
    return mean_of_positive(d * positive) + mean_of_positive((neg_margin - d).relu() * ~same)


def dense_triplet(x: Tensor, y: Tensor) -> Tensor:
    """One row of negatives for each positive pair."""
    d, same = distance_matrix(x), y[:, None] == y
    a, p = (same & ~torch.eye(len(y), dtype=torch.bool, device=y.device)).nonzero(as_tuple=True)
    return mean_of_positive((d[a, p, None] - d[a] + 0.05).relu() * ~same[a])


def pair_loss(
    rows: int, loss: str, name: str, backward: bool, dense: bool = False, **like: Any
) -> Case:
    """With `dense`, a margin makes every negative pair count, as at the start of training."""
    x = torch.randn(rows, 128, **like)
    options: dict[str, Any] = (
        {"neg_margin": 2.0} if dense else {} if loss == "ContrastiveLoss" else {"margin": 0.05}
    )

    def peer() -> Function:
        from pytorch_metric_learning import losses

        return getattr(losses, loss)(**options)

    inputs = [x, torch.arange(rows, device=x.device) % (rows // 8)]
    ours = getattr(keel, loss)(**options)
    plain = partial(dense_contrastive, **options) if loss == "ContrastiveLoss" else dense_triplet
    peers = {"pytorch-metric-learning": peer, "dense PyTorch": lambda: plain}
    if loss == "ContrastiveLoss":
        peers["torch.compile"] = compiled(plain)
    return make_case(name, backward, inputs, ours, peers)


def tight_classes(rows: int, name: str, backward: bool, **like: Any) -> Case:
    """As trained embeddings are: ten centres, and a little noise."""
    noise = torch.randn(rows, 128, **like)
    y = torch.randint(10, [rows], device=noise.device)
    x = torch.randn(10, 128, **like)[y] + 0.02 * noise
    # The peers' distances lose most of their digits between such rows.
    case = make_case(name, backward, [x, y], keel.contrastive_loss, {})
    case.yardsticks["keel on random rows"] = bind(keel.contrastive_loss, backward, noise, y)
    return case


def two_classes(rows: int, name: str, backward: bool, **like: Any) -> Case:
    """The peers would list every triplet, and run out of memory."""
    x = torch.randn(rows, 128, **like)
    y = torch.arange(rows, device=x.device) % 2
    case = make_case(name, backward, [x, y], keel.triplet_margin_loss, {})
    quarter = x[: rows // 4], y[: rows // 4]
    case.yardsticks["keel on a quarter of the rows"] = bind(
        keel.triplet_margin_loss, backward, *quarter
    )
    return case


def cases(device: torch.device, quick: bool, wanted: str) -> Iterator[Callable[[], Case]]:
    f32, bf16, cut = torch.float32, torch.bfloat16, 16 if quick else 1
    flownet = partial(correlation, [4, 256 // cut, 48, 64], 21, 2)
    contrastive = partial(pair_loss, 4096 // cut, "ContrastiveLoss")
    table: list[tuple[str, Callable[..., Case], list[bool], torch.dtype]] = [
        (
            "cross-entropy 2048 x 50257",
            partial(cross_entropy, [2048 // cut, 50257]),
            [False, True],
            f32,
        ),
        (
            "cross-entropy 8 x 19 x 256 x 512",
            partial(cross_entropy, [8, 19, 256 // cut, 512]),
            [True],
            f32,
        ),
        (
            "cross-entropy 2048 x 50257, softcap",
            partial(capped_cross_entropy, [2048 // cut, 50257]),
            [True],
            f32,
        ),
        ("cross-entropy 32 x 1000", partial(cross_entropy, [32, 1000]), [False, True], f32),
        ("cross-entropy 128 x 10", partial(cross_entropy, [128, 10]), [False, True], f32),
        ("FlowNetC 4 x 256 x 48 x 64", flownet, [False, True], f32),
        (
            "PWC 1 x 32 x 112 x 256",
            partial(correlation, [1, 32, 112, 256], 3 if quick else 9, 1),
            [False],
            f32,
        ),
        (
            "4M pairs of 4096 x 4096",
            partial(gather, 4096 // cut, (1 << 22) // cut),
            [False, True],
            f32,
        ),
        ("contrastive 4096 x 128", contrastive, [True], f32),
        ("contrastive 4096 x 128, all active", partial(contrastive, dense=True), [True], f32),
        ("contrastive 4096 x 128, tight classes", partial(tight_classes, 4096 // cut), [True], f32),
        ("triplet 4096 x 128, two classes", partial(two_classes, 4096 // cut), [True], f32),
        ("triplet 1024 x 128", partial(pair_loss, 1024 // cut, "TripletMarginLoss"), [True], f32),
    ]
    if device.type == "cuda":  # The headlines come first, for a run that is cut short.
        table[:0] = [
            (f"cross-entropy {n} x {c}", partial(cross_entropy, [n // cut, c]), [n == 8192], bf16)
            for n, c in [(8192, 128256), (16384, 131072), (16384, 50257), (32768, 256)]
        ] + [
            ("FlowNetC 4 x 256 x 48 x 64", flownet, [False], bf16),
        ]
    for title, build, passes, dtype in table:
        for backward in passes:
            name = (
                title
                + ", bf16" * (dtype == bf16)
                + (", with backward" if backward else ", forward")
            )
            if wanted in name:
                yield partial(
                    build, name + " (reduced)" * quick, backward, device=device, dtype=dtype
                )
