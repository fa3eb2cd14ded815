"""The options of the losses, checked. python/binding/options.h reads them in these orders."""

from typing import NamedTuple

from torch import Tensor

from keel._arguments import choice, integer, number

Number = float | Tensor


class Softmax(NamedTuple):
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    softcap: float = 0.0  # 0 for none.
    z_loss: float = 0.0


SOFTMAX_SCHEMA = "str reduction, int ignore_index, float smoothing, float softcap, float z_loss"


def softmax(
    reduction: str,
    ignore_index: int,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Softmax:
    cap = 0.0 if softcap is None else number("softcap", softcap)
    if softcap is not None and not cap > 0:
        raise ValueError(f"softcap is {softcap}; expected a positive number, or None.")
    return Softmax(
        choice("reduction", reduction, ("mean", "sum", "none")),
        integer("ignore_index", ignore_index),
        number("label_smoothing", label_smoothing),
        cap,
        number("z_loss", z_loss),
    )


def metric(name: str) -> str:
    return choice("metric", name, ("l2", "squared_l2", "dot"))


class PairLoss(NamedTuple):
    kind: str  # "contrastive", or a triplet loss's mining.
    margin: float
    neg_margin: float
    metric: str
    normalize: bool


PAIR_LOSS_SCHEMA = "str kind, float margin, float neg_margin, str metric, bool normalize"


def _margin(name: str, value: Number) -> float:
    """A learnt margin's gradient is added afterwards."""
    return number(name, value.detach() if isinstance(value, Tensor) else value)


def contrastive(pos_margin: Number, neg_margin: Number, name: str, normalize: bool) -> PairLoss:
    margins = _margin("pos_margin", pos_margin), _margin("neg_margin", neg_margin)
    return PairLoss("contrastive", *margins, metric(name), bool(normalize))


def triplet(margin: Number, name: str, normalize: bool, mining: str) -> PairLoss:
    kind = choice("mining", mining, ("all", "batch_hard"))
    return PairLoss(kind, _margin("margin", margin), 0.0, metric(name), bool(normalize))
