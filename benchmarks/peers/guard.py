"""What keel.checked() adds to a training step of ResNet-18 and of GPT-2.

    python benchmarks/peers/guard.py [--device cuda:1] [--rounds N]

Steps with and without the guard alternate. Their times vary by more than the guard costs, so it is
also timed alone, around the same guarded calls in a model that does next to no arithmetic.
"""

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch.utils.data import DataLoader, TensorDataset

import keel

Step = Callable[[], None]
MODES = (None, "raise", "skip")


def trainer(
    model: torch.nn.Module, loss: Callable[..., torch.Tensor], *batch: torch.Tensor
) -> Step:
    device, optimizer = next(model.parameters()).device, torch.optim.SGD(model.parameters(), 1e-4)

    def step() -> None:
        for tensors in DataLoader(TensorDataset(*batch), len(batch[0])):
            optimizer.zero_grad()
            loss(*(x.to(device) for x in tensors)).backward()
            optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return step


def resnet(device: torch.device, tiny: bool) -> Step:
    model = (torch.nn.Linear(1, 1000) if tiny else torchvision.models.resnet18()).to(device)
    images = torch.randn(16, 1) if tiny else torch.randn(16, 3, 224, 224)
    return trainer(
        model, lambda x, y: F.cross_entropy(model(x), y), images, torch.randint(1000, (16,))
    )


def gpt2(device: torch.device, tiny: bool) -> Step:
    small = {"n_embd": 2, "n_head": 1, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**small if tiny else {})
    model = transformers.GPT2LMHeadModel(config).to(device)
    return trainer(
        model, lambda x: model(x, labels=x).loss, torch.randint(config.vocab_size, (2, 128))
    )


def measure(step: Step, rounds: int) -> dict[str | None, float]:
    samples: dict[str | None, list[float]] = {mode: [] for mode in MODES}
    for turn in range(rounds + 1):
        for mode in MODES[turn % 3 :] + MODES[: turn % 3]:
            with keel.checked(mode) if mode else contextlib.nullcontext():
                start = time.perf_counter()
                step()
                samples[mode].append(time.perf_counter() - start)
    return {mode: statistics.median(values[1:]) for mode, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="tiny models, to see that it runs")
    flags = parser.parse_args()
    device, rounds = torch.device(flags.device), 1 if flags.quick else flags.rounds
    for name, make in (("ResNet-18, 16 x 224 x 224", resnet), ("GPT-2, 2 x 128 tokens", gpt2)):
        whole, alone = (
            measure(make(device, flags.quick), rounds),
            measure(make(device, True), 10 * rounds),
        )
        print(f"{name}: {whole[None] * 1e3:.1f} ms a step")
        for mode in MODES[1:]:
            own = alone[mode] - alone[None]
            print(
                f"  {mode:6} {whole[mode] / whole[None] - 1:+.1%} on the whole step; "
                f"alone {own * 1e3:.2f} ms, which is {own / whole[None]:.2%}"
            )


if __name__ == "__main__":
    main()
