"""`nn.Module` forms. Each takes the options of its function, and keeps them as attributes."""

from torch import Tensor, nn

from keel import _correlation, _cross_entropy, _pair_losses
from keel._correlation import IntOrPair
from keel._options import Number


class _WithOptions(nn.Module):
    def __init__(self, **options: object) -> None:
        super().__init__()
        self._names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class CrossEntropyLoss(_WithOptions):
    """See `keel.cross_entropy`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            reduction=_cross_entropy.reduction_from(size_average, reduce, reduction),
            label_smoothing=label_smoothing,
            softcap=softcap,
            z_loss=z_loss,
            inplace_backward=inplace_backward,
        )
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return _cross_entropy.cross_entropy(input, target, self.weight, **self._options())


class NLLLoss(_WithOptions):
    """See `keel.nll_loss`."""

    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        super().__init__(
            ignore_index=ignore_index,
            reduction=_cross_entropy.reduction_from(size_average, reduce, reduction),
        )
        self.register_buffer("weight", weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return _cross_entropy.nll_loss(input, target, self.weight, **self._options())


class SpatialCorrelationSampler(_WithOptions):
    """The module of that name in `spatial_correlation_sampler`."""

    def __init__(
        self,
        kernel_size: IntOrPair = 1,
        patch_size: IntOrPair = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
        *,
        scale: Number = 1.0,
    ) -> None:
        super().__init__(
            kernel_size=kernel_size,
            patch_size=patch_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            dilation_patch=dilation_patch,
            scale=scale,
        )

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return _correlation.spatial_correlation_sample(input1, input2, **self._options())


class StereoCorrelation(_WithOptions):
    """See `keel.stereo_correlation`."""

    def __init__(self, max_disparity: int, groups: int = 1) -> None:
        super().__init__(max_disparity=max_disparity, groups=groups)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return _correlation.stereo_correlation(left, right, **self._options())


class ContrastiveLoss(_WithOptions):
    """See `keel.contrastive_loss`."""

    def __init__(
        self,
        pos_margin: Number = 0.0,
        neg_margin: Number = 1.0,
        *,
        metric: str = "l2",
        normalize: bool = True,
    ) -> None:
        super().__init__(
            pos_margin=pos_margin, neg_margin=neg_margin, metric=metric, normalize=normalize
        )

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return _pair_losses.contrastive_loss(embeddings, labels, **self._options())


class TripletMarginLoss(_WithOptions):
    """See `keel.triplet_margin_loss`."""

    def __init__(
        self,
        margin: Number = 0.05,
        *,
        metric: str = "l2",
        normalize: bool = True,
        mining: str = "all",
    ) -> None:
        super().__init__(margin=margin, metric=metric, normalize=normalize, mining=mining)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return _pair_losses.triplet_margin_loss(embeddings, labels, **self._options())
