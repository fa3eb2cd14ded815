"""Operations on a batch that is split over the ranks of a `torch.distributed` group.

Shards may be uneven or empty. Every rank must make the same calls, and run backward. A wrong
argument, a bad label or index, or ranks that disagree raise the same error on every rank, at once,
and the next call works. For that each call waits for its current stream.

A lost rank raises within the process group's timeout. With NCCL, PyTorch ends the process instead,
unless TORCH_NCCL_BLOCKING_WAIT=1.

Gradients are those of the sum of all ranks' objectives. With a loss that every rank gets, they
equal one process's after DistributedDataParallel's averaging. There are no second ones.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from keel import _arguments, _core, _cross_entropy, _options, _pair_losses
from keel._arguments import accumulator, loss_dtype
from keel._context import begin_muted, fresh
from keel._operator import eager
from keel._options import Number, PairLoss, Softmax
from keel._ranks import Ranks, final

__all__ = [
    "contrastive_loss",
    "cross_entropy",
    "gather",
    "gather_pairs",
    "triplet_margin_loss",
    "vocab_parallel_cross_entropy",
]


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, ranks: Ranks, root: int) -> Tensor:
        ctx.ranks, ctx.root, ctx.shape = ranks, root, shard.shape
        whole = [shard.new_empty((0, *shard.shape[1:]))]

        def make_whole(rows: int) -> Tensor:
            whole[0] = fresh(shard.new_empty((rows, *shard.shape[1:])))
            return _readable(whole[0])

        ranks.begin().gather(_readable(shard), make_whole, root)
        return whole[0]

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.ranks:
            whole = ctx.ranks.take("the gradient", upstream)
            whole = whole.float() if whole.itemsize == 1 else whole  # Bytes cannot be summed.
            grad = whole.new_empty(ctx.shape)
            ctx.ranks.begin_muted().gather_backward(_readable(whole), _readable(grad), ctx.root)
        return final("gather", grad.to(upstream.dtype), upstream), None, None


_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def _readable(tensor: Tensor) -> Tensor:
    """The same memory in a dtype that the extension knows, since a gather only moves it."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if tensor.dtype in _READABLE or tensor.dim() == 0:
        return tensor
    return tensor.unsqueeze(-1).view(torch.uint8)


@eager
def gather(shard: Tensor, *, root: int | None = None, group: Any = None) -> Tensor:
    """All ranks' shards, concatenated in rank order. With `root`, the other ranks get no rows."""
    with Ranks(group) as ranks:
        shard = ranks.take_shard("shard", shard)
        if root is not None and not 0 <= _arguments.integer("root", root) < ranks.size:
            raise ValueError(f"root is {root}; expected a rank below {ranks.size}, or None.")
        return _Gather.apply(shard, ranks, -1 if root is None else int(root))


class _GatherPairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, matrix: Tensor, rows: Tensor, cols: Tensor, wrap_negative: bool, ranks: Ranks
    ) -> Tensor:
        values = matrix.new_empty(rows.shape)
        ranks.begin().gather_pairs(matrix, rows, cols, values, wrap_negative)
        ctx.save_for_backward(rows.clone(), cols.clone())  # The caller may reuse its own.
        ctx.ranks, ctx.shape, ctx.wrap_negative = ranks, matrix.shape, wrap_negative
        return values

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, cols = ctx.saved_tensors
        with ctx.ranks:
            values = ctx.ranks.take("the gradient", upstream)
            grad, call = values.new_empty(ctx.shape), ctx.ranks.begin_muted()
            call.gather_pairs(grad, rows, cols, values, ctx.wrap_negative, backward=True)
        return final("gather_pairs", grad, upstream), None, None, None, None


@eager
def gather_pairs(
    matrix: Tensor, rows: Tensor, cols: Tensor, *, wrap_negative: bool = False, group: Any = None
) -> Tensor:
    """`whole[rows, cols]` for this rank's global indices, where `matrix` is its rows of `whole`."""
    with Ranks(group) as ranks:
        matrix = ranks.take_shard("matrix", matrix)
        rows = _arguments.indices(ranks.take("rows", rows))
        cols = _arguments.indices(ranks.take("cols", cols))
        return _GatherPairs.apply(matrix, rows, cols, bool(wrap_negative), ranks)


class _PairLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shard: Tensor, labels: Tensor, options: PairLoss, wanted: bool, ranks: Ranks
    ) -> tuple[Tensor, Tensor]:
        loss, grad, totals = _pair_losses.new_outputs(shard, loss_dtype(shard), wanted)
        ranks.begin().pair_loss(options, shard, labels, loss, grad if wanted else None, totals)
        ctx.save_for_backward(grad)
        ctx.source = [shard]  # Only for its place in the graph, so its values may change.
        ctx.mark_non_differentiable(totals)
        ctx.ranks = ranks
        return loss, totals

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        grad = grad * ctx.ranks.sum(upstream, grad.dtype)
        return final("pair loss", grad, *ctx.source, upstream), None, None, None, None


@eager
def _pair_loss(
    embeddings: Tensor, labels: Tensor, group: Any, make_options: Any, *margins: Number
) -> Tensor:
    with Ranks(group) as ranks:
        embeddings = ranks.take_shard("embeddings", embeddings)
        labels, options = _arguments.labels(ranks.take("labels", labels)), make_options()
        wanted = _arguments.learnt(embeddings)
        loss, totals = _PairLoss.apply(embeddings, labels, options, wanted, ranks)
    return _pair_losses.with_margins(loss, totals, options, *margins)


def contrastive_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    group: Any = None,
    pos_margin: Number = 0.0,
    neg_margin: Number = 1.0,
    metric: str = "l2",
    normalize: bool = True,
) -> Tensor:
    """`keel.contrastive_loss` of the global batch. Each rank computes only its own anchors."""
    options = partial(_options.contrastive, pos_margin, neg_margin, metric, normalize)
    return _pair_loss(embeddings, labels, group, options, pos_margin, neg_margin)


def triplet_margin_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    group: Any = None,
    margin: Number = 0.05,
    metric: str = "l2",
    normalize: bool = True,
    mining: str = "all",
) -> Tensor:
    """`keel.triplet_margin_loss` of the global batch. Each rank computes only its own anchors."""
    options = partial(_options.triplet, margin, metric, normalize, mining)
    return _pair_loss(embeddings, labels, group, options, margin)


class _CrossEntropy(torch.autograd.Function):
    """The backward pass is local, from the global denominators or the ranks' row summaries."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: Softmax,
        by_class: bool,
        ranks: Ranks,
    ) -> Tensor:
        wide, denominator, summaries = accumulator(input.dtype), None, None
        if by_class:
            rows = torch.Size(_cross_entropy.row_shape(input)).numel()
            summaries = input.new_empty((ranks.size, rows, 5), dtype=wide)
        elif options.reduction != "none":
            denominator = input.new_empty(2, dtype=wide)
        loss = _cross_entropy.new_loss(input, options.reduction, loss_dtype(input))
        labels, soft = _cross_entropy.targets(input, target)
        ctx.classes = ranks.begin().cross_entropy(
            options, input, labels, soft, weight, loss, denominator, summaries
        )
        ctx.save_for_backward(input, labels, soft, weight, denominator, summaries)
        ctx.options, ctx.ranks = options, ranks
        return loss

    @staticmethod
    @eager
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, labels, soft, weight, denominator, summaries = ctx.saved_tensors
        grad = fresh(_cross_entropy.new_gradient(input))
        total = ctx.ranks.take("the gradient", upstream)
        if denominator is not None:
            total = ctx.ranks.sum(total, denominator.dtype)
        _core.cross_entropy_gradient(
            begin_muted(input),
            ctx.options,
            nll=False,
            logits=input,
            labels=labels,
            soft_targets=soft,
            weight=weight,
            grad_logits=grad,
            grad_loss=total,
            denominator=denominator,
            summaries=summaries,
            first_class=ctx.classes[0],
            classes=ctx.classes[1],
        )
        return final("cross-entropy", grad, input, upstream), None, None, None, None, None


@eager
def _sharded_cross_entropy(
    by_class: bool, input: Tensor, target: Tensor, weight: Tensor | None, group: Any, *settings: Any
) -> Tensor:
    with Ranks(group) as ranks:
        input, target = ranks.take_shard("logits", input), ranks.take("target", target)
        weight = None if weight is None else ranks.take("weight", weight)
        if _arguments.learnt(target) or _arguments.learnt(weight):
            raise ValueError("target or weight requires grad, but a sharded loss gives it none.")
        options = _options.softmax(*settings)
        input, target, weight, _, options = _cross_entropy.prepare(input, target, weight, options)
        return _CrossEntropy.apply(input, target, weight, options, by_class, ranks)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    group: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`keel.cross_entropy` of the global batch: a mean divides by the weight of all ranks' rows."""
    settings = (reduction, ignore_index, label_smoothing, softcap, z_loss)
    return _sharded_cross_entropy(False, input, target, weight, group, *settings)


def vocab_parallel_cross_entropy(
    local_logits: Tensor,
    target: Tensor,
    *,
    group: Any = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`keel.cross_entropy` with the classes split between ranks, in rank order.

    Every rank has all labels, which must be the same, and exchanges five values a row. This is
    model parallelism, so the gradient is that of the one loss, not of the ranks' sum.
    """
    settings = (reduction, ignore_index, label_smoothing, softcap, z_loss)
    return _sharded_cross_entropy(True, local_logits, target, weight, group, *settings)
