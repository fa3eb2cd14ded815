"""Pair distances, and contrastive and triplet losses that never build the N x N matrix."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from keel import _arguments, _core, _options
from keel._arguments import accumulator, autocasts, learnt, loss_dtype, require_tensors
from keel._context import begin, begin_muted, fresh
from keel._gather import index_pairs
from keel._operator import define, new_gradients, only, tracing
from keel._options import Number, PairLoss


def _distances(
    query: Tensor,
    ref: Tensor,
    rows: Tensor,
    cols: Tensor,
    metric: str,
    normalize: bool,
    dtype: torch.dtype,
) -> Tensor:
    values = fresh(query.new_empty(rows.shape, dtype=dtype))
    _core.pair_distances(begin(query), query, ref, rows, cols, metric, normalize, values)
    return values


def _new_gradients(query: Tensor, ref: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return new_gradients(rest[-1], query, ref)


def _distance_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    query, ref, rows, cols, upstream, metric, normalize, needed = arguments
    grads = _new_gradients(*arguments)
    _core.pair_distances_backward(
        begin_muted(query),
        query,
        ref,
        rows,
        cols,
        metric,
        normalize,
        upstream,
        *only(needed, grads),
    )
    return grads


def _save_distances(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:6]


def _distances_backward(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    needed = list(ctx.needs_input_grad[:2])
    grads = _distance_gradients_op(*ctx.saved_tensors, upstream, *ctx.options, needed)
    return only(needed, grads)


_PAIRS = "Tensor query, Tensor ref, Tensor rows, Tensor cols"
_distances_op = define(
    "pair_distances",
    f"({_PAIRS}, str metric, bool normalize, ScalarType dtype) -> Tensor",
    _distances,
    lambda query, ref, rows, *rest: query.new_empty(rows.shape, dtype=rest[-1]),
    _save_distances,
    _distances_backward,
)
_distance_gradients_op = define(
    "pair_distances_backward",
    f"({_PAIRS}, Tensor upstream, str metric, bool normalize, bool[] needed) -> (Tensor, Tensor)",
    _distance_gradients,
    _new_gradients,
)


def pair_distances(
    query: Tensor,
    ref: Tensor,
    rows: Tensor,
    cols: Tensor,
    *,
    metric: str = "l2",
    normalize: bool = True,
) -> Tensor:
    """Compares query[rows] with ref[cols] by "l2", "squared_l2" or "dot", without a matrix."""
    require_tensors(query=query, ref=ref, rows=rows, cols=cols)
    if query.dtype != ref.dtype and autocasts(query):
        common = torch.promote_types(query.dtype, ref.dtype)
        query, ref = query.to(common), ref.to(common)
    options = _options.metric(metric), bool(normalize), loss_dtype(query)
    return _distances_op(query, ref, *index_pairs(rows, cols), *options)


def new_outputs(
    embeddings: Tensor, dtype: torch.dtype, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, its gradient, and the sum and count of the positive terms on each of its sides."""
    shape = embeddings.shape if with_gradient else (0,)
    grad = embeddings.new_empty(shape, dtype=accumulator(embeddings.dtype))
    return embeddings.new_empty((), dtype=dtype), grad, grad.new_empty(4, dtype=torch.float64)


def _forward(
    embeddings: Tensor,
    labels: Tensor | None,
    a1: Tensor | None,
    p: Tensor | None,
    a2: Tensor | None,
    n: Tensor | None,
    dtype: torch.dtype,
    with_gradient: bool,
    *options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient comes with the loss, because later it would need the loss's work again."""
    loss, grad, totals = new_outputs(embeddings, dtype, with_gradient)
    wanted, call = fresh(grad) if with_gradient else None, begin(embeddings)
    _core.pair_loss(call, options, embeddings, labels, a1, p, a2, n, loss, wanted, totals)
    return loss, grad, totals


def _scale(embeddings: Tensor, grad: Tensor, upstream: Tensor) -> Tensor:
    """Takes the embeddings so that asking for a second derivative raises, and does not give 0."""
    return torch.mul(grad, upstream, out=embeddings.new_empty(embeddings.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[1], *inputs[:6])
    ctx.dtype, ctx.with_gradient, *ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, upstream: Tensor) -> list[Tensor]:
    grad, embeddings, *indices = ctx.saved_tensors
    if not ctx.with_gradient:  # The call was exported, traced or mapped without it.
        grad = _forward_op(embeddings.detach(), *indices, ctx.dtype, True, *ctx.options)[1]
    return [_scale_op(embeddings, grad, upstream)]


_forward_op = define(
    "pair_loss",
    "(Tensor embeddings, Tensor? labels, Tensor? anchors, Tensor? positives, "
    "Tensor? negative_anchors, Tensor? negatives, ScalarType dtype, bool with_gradient, "
    f"{_options.PAIR_LOSS_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    _forward,
    lambda embeddings, *rest: new_outputs(embeddings, *rest[5:7]),
    _save,
    _backward,
)
_scale_op = define(
    "pair_loss_backward",
    "(Tensor embeddings, Tensor grad, Tensor upstream) -> Tensor",
    _scale,
    lambda embeddings, *_: embeddings.new_empty(embeddings.shape),
)


def with_margins(loss: Tensor, totals: Tensor, options: PairLoss, *margins: Number) -> Tensor:
    """The same value, with a gradient by learnt margins. Each moves its side's mean one for one."""
    for side, margin in enumerate(margins):
        if isinstance(margin, Tensor) and learnt(margin):
            rises = options.kind != "contrastive" or (side == 1) != (options.metric == "dot")
            zero = (margin - margin.detach()).reshape(()).to(loss.dtype)
            loss = loss + (zero if rises else -zero) * (totals[2 * side + 1] > 0)
    return loss


def _loss(
    options: PairLoss, margins: tuple[Number, ...], embeddings: Tensor, **given: Tensor
) -> Tensor:
    require_tensors(embeddings=embeddings, **given)
    with_gradient = embeddings.requires_grad and torch.is_grad_enabled() and not tracing()
    labels = _arguments.labels(given["labels"]) if "labels" in given else None
    lists = [_arguments.indices(given[x]) if x in given else None for x in ("a1", "p", "a2", "n")]
    dtype = loss_dtype(embeddings)
    loss, _, totals = _forward_op(embeddings, labels, *lists, dtype, with_gradient, *options)
    return with_margins(loss, totals, options, *margins)


def contrastive_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    pos_margin: Number = 0.0,
    neg_margin: Number = 1.0,
    metric: str = "l2",
    normalize: bool = True,
) -> Tensor:
    """pytorch-metric-learning's `ContrastiveLoss` over all pairs, in memory linear in N.

    It is the mean of the positive relu(d - pos_margin) over same-label pairs, plus that of
    relu(neg_margin - d) over the others. For metric "dot" the differences change sign. A
    margin may be a tensor that is learnt. Reading its value waits for its device.
    """
    options = _options.contrastive(pos_margin, neg_margin, metric, normalize)
    return _loss(options, (pos_margin, neg_margin), embeddings, labels=labels)


def contrastive_loss_from_pairs(
    embeddings: Tensor,
    pairs: Sequence[Tensor],
    *,
    pos_margin: Number = 0.0,
    neg_margin: Number = 1.0,
    metric: str = "l2",
    normalize: bool = True,
) -> Tensor:
    """`contrastive_loss` over a miner's (a1, p, a2, n), with every index checked."""
    a1, p, a2, n = pairs
    options = _options.contrastive(pos_margin, neg_margin, metric, normalize)
    return _loss(options, (pos_margin, neg_margin), embeddings, a1=a1, p=p, a2=a2, n=n)


def triplet_margin_loss(
    embeddings: Tensor,
    labels: Tensor,
    *,
    margin: Number = 0.05,
    metric: str = "l2",
    normalize: bool = True,
    mining: str = "all",
) -> Tensor:
    """pytorch-metric-learning's `TripletMarginLoss`, without listing the triplets.

    It is the mean of the positive relu(d_ap - d_an + margin). With mining "batch_hard", each anchor
    has one triplet: its farthest positive and its nearest negative.
    """
    options = _options.triplet(margin, metric, normalize, mining)
    return _loss(options, (margin,), embeddings, labels=labels)


def triplet_margin_loss_from_triplets(
    embeddings: Tensor,
    triplets: Sequence[Tensor],
    *,
    margin: Number = 0.05,
    metric: str = "l2",
    normalize: bool = True,
) -> Tensor:
    """`triplet_margin_loss` over a miner's (a, p, n), with every index checked."""
    a, p, n = triplets
    options = _options.triplet(margin, metric, normalize, "all")
    return _loss(options, (margin,), embeddings, a1=a, p=p, n=n)
