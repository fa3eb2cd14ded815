"""What a data set says about its samples, without loading any."""

import bisect
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

_MOST_NAMED = 3


def _origin(dataset: Any, index: int) -> tuple[Any, int]:
    """Looks through subsets and concatenations."""
    while True:
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif isinstance(dataset, ConcatDataset):
            index %= len(dataset)
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        else:
            return dataset, index


def _listed(dataset: Any) -> Tensor | None:
    """One integer for each sample, from its `targets` or its `samples` of (file, class)."""
    try:
        if isinstance(dataset, TensorDataset):
            listed = dataset.tensors[1]
        elif hasattr(dataset, "targets"):
            listed = torch.as_tensor(dataset.targets)
        else:
            listed = torch.tensor([sample[1] for sample in dataset.samples])
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        return None  # They are missing, or are something else, such as the files of masks.
    fits = listed.shape == (len(dataset),) and not listed.is_floating_point()
    return listed.long().cpu() if fits else None


def listed_labels(dataset: Any) -> Tensor | None:
    """The labels that loading each sample would give, if the data set lists them."""
    for kind in (Subset, ConcatDataset, TensorDataset):
        if isinstance(dataset, kind) and type(dataset).__getitem__ is not kind.__getitem__:
            return None  # The subclass may change them.
    if isinstance(dataset, Subset):
        whole = listed_labels(dataset.dataset)
        return None if whole is None else whole[torch.as_tensor(dataset.indices, dtype=torch.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [part for part in map(listed_labels, dataset.datasets) if part is not None]
        return torch.cat(parts) if len(parts) == len(dataset.datasets) else None
    listed, transform = _listed(dataset), getattr(dataset, "target_transform", None)
    if listed is None or transform is None:
        return listed
    values, places = listed.unique(return_inverse=True)
    mapped = [torch.as_tensor(transform(value)) for value in values.tolist()]
    if any(x.dim() > 0 or x.is_floating_point() for x in mapped):
        return None
    return torch.tensor([x.item() for x in mapped], dtype=torch.int64)[places]


def _name(index: int, source: Any, at: int, listed: Tensor | None) -> str:
    details = []
    samples, classes = getattr(source, "samples", None), getattr(source, "classes", None)
    if isinstance(samples, Sequence) and len(samples) == len(source):
        sample = samples[at]
        file = sample[0] if isinstance(sample, tuple | list) and sample else sample
        if isinstance(file, str) or hasattr(file, "__fspath__"):
            details.append(str(file))
    if listed is not None and isinstance(classes, Sequence) and 0 <= listed[at] < len(classes):
        details.append(f"class {classes[int(listed[at])]!r}")
    return f"Sample {index} of the data set" + (
        f" is {', of '.join(details)}." if details else " holds it."
    )


def describe(dataset: Any, indices: Sequence[int], limit: int) -> list[str]:
    """Lines about those samples, whose labels should have been below `limit`."""
    lines, sources, past_the_end = [], {}, False
    for index in indices[:_MOST_NAMED]:
        source, at = _origin(dataset, index)
        if id(source) not in sources:
            sources[id(source)] = source, _listed(source)
        listed = sources[id(source)][1]
        lines.append(_name(index, source, at, listed))
        past_the_end |= listed is not None and int(listed[at]) >= limit
    if len(indices) > _MOST_NAMED:
        lines.append(f"{len(indices) - _MOST_NAMED} more samples are bad too.")
    for source, listed in sources.values() if past_the_end else ():
        classes = getattr(source, "classes", None)
        if listed is not None and isinstance(classes, Sequence) and len(classes) > limit:
            lines.append(_too_many_classes(classes, Counter(listed.tolist()), limit))
    return lines


def _too_many_classes(classes: Sequence[object], counts: Counter[int], limit: int) -> str:
    text = f"The data set has {len(classes)} classes, and the model has {limit}."
    rarest, next_rarest, *_ = sorted(range(len(classes)), key=counts.__getitem__) * 2
    if 2 * counts[rarest] > counts[next_rarest]:
        return text
    count = counts[rarest]
    text += f" Class {classes[rarest]!r} has only {count} sample{'s' * (count != 1)}"
    text += ", and may be a stray."
    return text + (" It would shift the labels of all classes after it." if rarest < limit else "")
