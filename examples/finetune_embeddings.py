"""Fine-tunes a sentence encoder with a CLIP loss, on ranks whose shards are uneven.

torchrun --nproc-per-node 2 finetune_embeddings.py

It learns to match the name of a function in Python's standard library with its documentation.
First it compares the ranks' gradients with those of one process that uses plain PyTorch.
"""

import argparse
import importlib
import inspect
import math
import os
import random
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import keel

MODULES = """argparse ast asyncio base64 calendar codecs configparser decimal difflib doctest
email.message email.utils fractions ftplib gzip http.client imaplib inspect ipaddress logging
mailbox optparse os pathlib pickle platform pydoc random shutil smtplib socket statistics subprocess
tarfile tempfile textwrap threading traceback typing unittest urllib.parse zipfile"""

Pair = tuple[str, str]


def documented_functions() -> list[Pair]:
    """Names and docstrings, each distinct, and shuffled alike on every rank."""
    names: dict[str, str] = {}
    for module in map(importlib.import_module, MODULES.split()):
        classes: list[Any] = [each for each in vars(module).values() if inspect.isclass(each)]
        for owner in (module, *classes):
            for name, member in vars(owner).items():
                if inspect.isfunction(member) and member.__doc__ and not name.startswith("_"):
                    text = " ".join(member.__doc__.split())
                    names.setdefault(text, f"{owner.__name__} {name}".replace("_", " "))
    pairs = sorted({name: text for text, name in sorted(names.items())}.items())
    random.Random(0).shuffle(pairs)
    return pairs


class Encoder(nn.Module):
    def __init__(self, name: str, tokens: int) -> None:
        super().__init__()
        self.tokenizer, self.tokens = AutoTokenizer.from_pretrained(name), tokens
        self.transformer = AutoModel.from_pretrained(name)
        self.transformer.pooler = None  # DistributedDataParallel wants every parameter used.
        self.log_scale = nn.Parameter(torch.tensor(math.log(20)))

    def embed(self, texts: Sequence[str]) -> Tensor:
        batch = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.tokens, return_tensors="pt"
        ).to(self.log_scale.device)
        mask = batch["attention_mask"].unsqueeze(-1)
        return (self.transformer(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    def forward(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        names, texts = zip(*pairs, strict=True)
        return self.embed(names), self.embed(texts), self.log_scale.exp()


def shard(pairs: list[Pair], rank: int) -> list[Pair]:
    """Rank r gets r + 1 shares."""
    size = dist.get_world_size()
    begin, end = (len(pairs) * r * (r + 1) // (size * (size + 1)) for r in (rank, rank + 1))
    return pairs[begin:end]


def sharded_loss(model: nn.Module, pairs: list[Pair]) -> Tensor:
    query, keys, scale = model(shard(pairs, dist.get_rank()))
    return keel.distributed.info_nce(query, keys, scale=scale, symmetric=True)


def dense_logits(encoder: Encoder, pairs: list[Pair]) -> tuple[Tensor, Tensor]:
    """The whole matrix, and its targets."""
    query, keys, scale = encoder(pairs)
    logits = scale * F.normalize(query) @ F.normalize(keys).T
    return logits, torch.arange(len(pairs), device=logits.device)


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def compare_gradients(encoder: Encoder, parallel: nn.Module, pairs: list[Pair]) -> None:
    encoder.eval()  # Dropout would differ.
    loss = sharded_loss(parallel, pairs)
    loss.backward()
    logits, target = dense_logits(encoder, pairs)
    whole = (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2
    errors = []
    for parameters in (list(encoder.transformer.parameters()), [encoder.log_scale]):
        want = torch.autograd.grad(whole, parameters, retain_graph=True)
        got: list[Any] = [p.grad for p in parameters]
        differences = [a - b for a, b in zip(got, want, strict=True)]
        errors.append(nn.utils.get_total_norm(differences) / nn.utils.get_total_norm(want))
    say(f"loss {loss:.5f}, in one process {whole:.5f}")
    say(
        f"gradients differ, relative to their norm, by {errors[0]:.1e} for the encoder "
        f"and {errors[1]:.1e} for the scale"
    )


@torch.no_grad()
def evaluate(encoder: Encoder, pairs: list[Pair], when: str) -> None:
    if dist.get_rank() == 0:
        logits, target = dense_logits(encoder.eval(), pairs)
        found, loss = (logits.argmax(1) == target).sum(), F.cross_entropy(logits, target)
        say(f"{when}: {found} of {len(pairs)} held-out names find their text, loss {loss:.3f}")


def train(options: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())
    pairs = documented_functions()
    held_out, pairs = pairs[: options.held_out], pairs[options.held_out :]
    sampler = random.Random(0)
    batches = [sampler.sample(pairs, options.batch) for _ in range(options.steps)]
    sizes = [len(shard(batches[0], rank)) for rank in range(dist.get_world_size())]
    if 0 in sizes:  # Keel takes an empty shard, but the tokenizer does not.
        raise SystemExit(f"--batch {options.batch} leaves a rank without text; use a larger one.")
    say(f"{len(pairs)} pairs to train on, in shards of {sizes} pairs")

    encoder = Encoder(options.model, options.tokens).to(device)
    parallel = nn.parallel.DistributedDataParallel(encoder)
    compare_gradients(encoder, parallel, batches[0])
    evaluate(encoder, held_out, "before")
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=3e-5)
    encoder.train()
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = sharded_loss(parallel, batch)
        loss.backward()
        optimizer.step()
        if step % 5 == 0 or step == len(batches):
            say(f"step {step}: loss {loss:.3f}")
    evaluate(encoder, held_out, "after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=32, help="pairs in a step, on all ranks")
    parser.add_argument("--tokens", type=int, default=32, help="the longest text")
    parser.add_argument("--held-out", type=int, default=256, help="pairs to evaluate on")
    options = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    train(options, device)
    # After the model is gone: PyTorch can deadlock if DistributedDataParallel outlives its group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
