"""Checked CUDA and CPU kernels for PyTorch.

Wrong arguments raise `ValueError` or `TypeError`. A label or index out of range raises
`OutOfRangeError`, which names it: at once on the CPU, and on a GPU at the next Keel call that sees
it, or at `check()`. The GPU keeps working either way. `checked()` brings the same to
PyTorch's own operations.
"""

from keel import distributed
from keel._causal_lm import patch_causal_lm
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
from keel._head import linear_cross_entropy, linear_log_probs
from keel._labels import LabelReport, validate_dataset, validate_labels
from keel._lookup import CorrBlock, CorrelationPyramid, correlation_lookup
from keel._modules import (
    Correlation,
    CrossEntropyLoss,
    NLLLoss,
    SpatialCorrelationSampler,
    StereoCorrelation,
)
from keel._pair_distances import pair_distances
from keel._pair_losses import (
    contrastive_loss,
    contrastive_loss_from_pairs,
    triplet_margin_loss,
    triplet_margin_loss_from_triplets,
)
from keel._pair_modules import (
    CircleLoss,
    ContrastiveLoss,
    CrossBatchMemory,
    InfoNCELoss,
    MultiSimilarityLoss,
    NTXentLoss,
    SigLIPLoss,
    SupConLoss,
    TripletMarginLoss,
)
from keel._softmax_losses import (
    circle_loss,
    info_nce,
    multi_similarity_loss,
    ntxent_loss,
    siglip_loss,
    supcon_loss,
)

__all__ = [
    "CircleLoss",
    "ContrastiveLoss",
    "CorrBlock",
    "Correlation",
    "CorrelationPyramid",
    "CrossBatchMemory",
    "CrossEntropyLoss",
    "GpuInfo",
    "InfoNCELoss",
    "LabelReport",
    "MultiSimilarityLoss",
    "NLLLoss",
    "NTXentLoss",
    "OutOfRangeError",
    "SigLIPLoss",
    "SpatialCorrelationSampler",
    "StereoCorrelation",
    "SupConLoss",
    "TripletMarginLoss",
    "all_pairs",
    "all_triplets",
    "check",
    "check_indices",
    "checked",
    "circle_loss",
    "contrastive_loss",
    "contrastive_loss_from_pairs",
    "correlation_lookup",
    "cross_entropy",
    "cross_entropy_with_grad",
    "cross_entropy_with_lse",
    "devices",
    "distributed",
    "faults",
    "gather_pairs",
    "gather_rows",
    "info_nce",
    "linear_cross_entropy",
    "linear_log_probs",
    "multi_similarity_loss",
    "nll_loss",
    "ntxent_loss",
    "pair_distances",
    "patch_causal_lm",
    "siglip_loss",
    "spatial_correlation_sample",
    "stereo_correlation",
    "supcon_loss",
    "triplet_margin_loss",
    "triplet_margin_loss_from_triplets",
    "validate_dataset",
    "validate_labels",
]
