"""Cases of the correlations and the lookup."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from case import Case, Function, compiled, make_case
from torch import Tensor

import keel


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


def dense_lookups(fmap1: Tensor, fmap2: Tensor, coords: Tensor, times: int) -> Tensor:
    """As torchvision's RAFT does them. Returns the last."""
    from torchvision.models.optical_flow.raft import CorrBlock

    block = CorrBlock()
    block.build_pyramid(fmap1, fmap2)
    return repeat(block.index_pyramid, coords, times)


def keel_lookups(fmap1: Tensor, fmap2: Tensor, coords: Tensor, times: int) -> Tensor:
    return repeat(keel.CorrelationPyramid(fmap1, fmap2), coords, times)


def repeat(look_up: Function, coords: Tensor, times: int) -> Tensor:
    """With gradients, their sum. Without, each is dropped before the next, as in inference."""
    result = look_up(coords)
    for step in range(1, times):
        if result.requires_grad:
            result = result + look_up(coords + step / 8)
        else:
            del result
            result = look_up(coords + step / 8)
    return result


def lookup(
    shape: list[int],
    times: int,
    name: str,
    backward: bool,
    rough: bool = False,
    dense: bool = True,
    **like: Any,
) -> Case:
    """A pyramid and `times` lookups. Rough flow points anywhere.

    `dense` is off where the volume would not fit.
    """
    maps = [torch.randn(shape, **like), torch.randn(shape, **like)]
    y, x = torch.meshgrid(
        *(torch.arange(size, device=maps[0].device) for size in shape[2:]), indexing="ij"
    )
    coords = torch.stack([x + 5 * torch.sin(y / 13) + 0.3, y + 3 * torch.cos(x / 17)])[None]
    if rough:
        coords = torch.rand_like(coords) * coords.new_tensor([shape[3], shape[2]]).view(2, 1, 1)
    theirs = partial(dense_lookups, coords=coords, times=times)
    peers: dict[str, Callable[[], Function]] = {"dense volume": lambda: theirs} if dense else {}
    ours = partial(keel_lookups, coords=coords, times=times)
    return make_case(name, backward, maps, ours, peers, memory=True)
