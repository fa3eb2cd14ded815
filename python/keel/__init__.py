"""Checked CUDA and CPU kernels for PyTorch.

Wrong arguments raise `ValueError` or `TypeError`. A label or index out of range raises
`OutOfRangeError`, which names it: at once on the CPU, and on a GPU at the next Keel call that sees
it, or at `check()`. The GPU keeps working either way. `checked()` brings the same to
PyTorch's own operations.
"""

from keel import distributed
from keel._checks import check_indices
from keel._context import check, faults
from keel._correlation import spatial_correlation_sample, stereo_correlation
from keel._cross_entropy import (
    cross_entropy,
    cross_entropy_with_grad,
    cross_entropy_with_lse,
    nll_loss,
)
from keel._devices import GpuInfo, devices
from keel._errors import OutOfRangeError
from keel._gather import all_pairs, all_triplets, gather_pairs, gather_rows
from keel._guard import checked
from keel._labels import LabelReport, validate_dataset, validate_labels
from keel._modules import (
    ContrastiveLoss,
    CrossEntropyLoss,
    NLLLoss,
    SpatialCorrelationSampler,
    StereoCorrelation,
    TripletMarginLoss,
)
from keel._pair_losses import (
    contrastive_loss,
    contrastive_loss_from_pairs,
    pair_distances,
    triplet_margin_loss,
    triplet_margin_loss_from_triplets,
)

__all__ = [
    "ContrastiveLoss",
    "CrossEntropyLoss",
    "GpuInfo",
    "LabelReport",
    "NLLLoss",
    "OutOfRangeError",
    "SpatialCorrelationSampler",
    "StereoCorrelation",
    "TripletMarginLoss",
    "all_pairs",
    "all_triplets",
    "check",
    "check_indices",
    "checked",
    "contrastive_loss",
    "contrastive_loss_from_pairs",
    "cross_entropy",
    "cross_entropy_with_grad",
    "cross_entropy_with_lse",
    "devices",
    "distributed",
    "faults",
    "gather_pairs",
    "gather_rows",
    "nll_loss",
    "pair_distances",
    "spatial_correlation_sample",
    "stereo_correlation",
    "triplet_margin_loss",
    "triplet_margin_loss_from_triplets",
    "validate_dataset",
    "validate_labels",
]
