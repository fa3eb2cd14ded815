"""Real processes on loopback: gloo on the CPU, and NCCL where there are enough GPUs."""

import datetime
import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.multiprocessing as mp
from torch.testing import assert_close

import keel
from keel._collectives import Collectives

ROWS = {1: [17], 2: [13, 4], 3: [6, 0, 11]}


def start(rank, size, backend, devices, store, scenario, seconds):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    device = devices[rank]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    begin = sum(ROWS[size][:rank])
    scenario(rank, size, slice(begin, begin + ROWS[size][rank]), device)


def losses_match_one_process(rank, size, mine, device):
    x = torch.randn(17, 5, dtype=torch.float64).to(device)
    y = torch.randint(4, (17,)).to(device)
    weight = (torch.rand(6, dtype=torch.float64) + 0.5).to(device)
    for name, options in [
        ("contrastive_loss", {}),
        ("triplet_margin_loss", {}),
        ("triplet_margin_loss", {"mining": "batch_hard"}),
        ("cross_entropy", {"weight": weight, "ignore_index": 1, "label_smoothing": 0.1}),
        ("cross_entropy", {"weight": weight, "z_loss": 0.1}),
        ("cross_entropy", {"reduction": "sum"}),
    ]:
        model = torch.nn.Linear(5, 6, dtype=torch.float64).to(device)
        want = getattr(keel, name)(model(x), y, **options)
        want_grads = torch.autograd.grad(want, list(model.parameters()))
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        loss = getattr(keel.distributed, name)(parallel(x[mine]), y[mine], **options)
        loss.backward()
        assert_close((loss, *(p.grad for p in model.parameters())), (want, *want_grads))


def vocabulary_shards_match_one_process(rank, size, mine, device):
    x = torch.randn(9, 17).to(device).requires_grad_()
    y = torch.randint(17, (9,)).to(device)
    for reduction in ("mean", "none"):
        want = torch.nn.functional.cross_entropy(x, y, label_smoothing=0.1, reduction=reduction)
        loss = keel.distributed.vocab_parallel_cross_entropy(
            x[:, mine], y, label_smoothing=0.1, reduction=reduction
        )
        grads = [torch.autograd.grad(value.sum(), x)[0][:, mine] for value in (loss, want)]
        assert_close((loss, grads[0]), (want, grads[1]))


def gathers_match_one_process(rank, size, mine, device):
    x = torch.randn(17, 3).to(device).requires_grad_()
    for root in (None, size - 1):
        whole = keel.distributed.gather(x[mine], root=root)
        assert_close(whole, x if root in (None, rank) else x[:0])
        (grad,) = torch.autograd.grad(whole.square().sum(), x)
        assert_close(grad[mine], 2 * x[mine] * (size if root is None else 1))
    for dtype in (torch.bool, torch.int16, torch.complex64):
        assert_close(keel.distributed.gather(x.detach().to(dtype)[mine]), x.detach().to(dtype))
    rows, cols = torch.randint(17, (17,)).to(device), torch.randint(3, (17,)).to(device)
    values = keel.distributed.gather_pairs(x[mine], rows[mine], cols[mine])
    assert_close(values, x[rows, cols][mine])
    grads = [torch.autograd.grad(v.square().sum(), x)[0][mine] for v in (values, x[rows, cols])]
    assert_close(*grads)


def unusual_tensors_work(rank, size, mine, device):
    x, i = torch.ones(17, 2, device=device, requires_grad=True), torch.zeros(2).long().to(device)
    shard = x[mine] + 0
    losses = [keel.distributed.gather_pairs(shard, i, i).sum()]
    losses += [keel.distributed.contrastive_loss(shard, torch.zeros(17).long().to(device)[mine])]
    if rank == 0:  # Backward needs neither.
        i.zero_()
        shard.relu_()
    assert torch.autograd.grad(sum(losses), x)[0].sum() == (2 * size if rank == 0 else 0)
    small = keel.distributed.gather(x[mine].to(torch.float8_e4m3fn))
    assert (torch.autograd.grad(small.float().sum(), x)[0][mine] == size).all()
    pending = functional.all_reduce(torch.ones(1, 2, device=device), "sum", dist.group.WORLD)
    assert keel.distributed.gather(pending).tolist() == [[size] * 2] * size


def errors_reach_every_rank(rank, size, mine, device):
    x, y, last = torch.zeros(17, 4, device=device), torch.zeros(17).long().to(device), size - 1
    bad = y.clone()
    bad[15] = 4
    with pytest.raises(keel.OutOfRangeError, match=rf"\(rank {last}\): labels\[15\] = 4"):
        keel.distributed.cross_entropy(x[mine], bad[mine])
    with pytest.raises(keel.OutOfRangeError, match=rf"\(rank {last}\): cols\[15\] = 4"):
        keel.distributed.gather_pairs(x[mine], y[mine], bad[mine])
    by_class = partial(keel.distributed.vocab_parallel_cross_entropy, x.T[:1, mine].expand(17, -1))
    with pytest.raises(keel.OutOfRangeError, match=r"labels\[15\] = 20") as caught:
        by_class(5 * bad)
    assert (caught.value.position, caught.value.value, caught.value.limit) == ((15,), 20, 17)
    with pytest.raises(ValueError, match=f"labels or weights of rank {last} differ"):
        by_class(y + 2 * (rank == last))
    with pytest.raises(ValueError, match=rf"rank {last} has .* embeddings f32 \[\*, 3\]"):
        keel.distributed.contrastive_loss(x[mine, : 3 if rank == last else 4], y[mine])
    with pytest.raises(ValueError, match=r"rank 1 has .*torch\.float16"):
        keel.distributed.cross_entropy(x[mine].half() if rank == 1 else x[mine], y[mine])
    with pytest.raises(TypeError, match=r"rank 0: .*labels has dtype f32"):
        keel.distributed.cross_entropy(x[mine], y[mine].float() if rank == 0 else y[mine])
    with pytest.raises(ValueError, match=r"rank 0 has .* with grad.* rank 1 has .* without grad"):
        keel.distributed.gather(x[mine].clone().requires_grad_(rank != 1))
    for odd, error, message in [
        (None, TypeError, "rank 1: shard is a NoneType"),
        (x.cpu().to_sparse(), TypeError, "rank 1: shard is a torch.sparse_coo tensor"),
        (x.to("meta"), ValueError, "rank 1: shard is on meta"),
        *[(x.cpu(), ValueError, "rank 1 has .* on cpu")] * x.is_cuda,
    ]:
        with pytest.raises(error, match=message):
            keel.distributed.gather(odd if rank == 1 else x[mine])
    with pytest.raises(TypeError, match=r"rank 1: root is 0\.5"):
        keel.distributed.gather(x[mine], root=0.5 if rank == 1 else 0)
    with pytest.warns(RuntimeWarning, match=r"labels\[15\] = 4"), keel.checked("skip"):
        assert keel.distributed.cross_entropy(x[mine], bad[mine]).isfinite()
    assert [error.rank for error in keel.faults()] == [last]
    assert_close(
        keel.distributed.cross_entropy(x[mine], y[mine]).item(), 1.3862943611, atol=1e-6, rtol=0
    )


def everything(*arguments):
    size = arguments[1]
    losses_match_one_process(*arguments)
    vocabulary_shards_match_one_process(*arguments)
    if size > 1:
        errors_reach_every_rank(*arguments)
    gathers_match_one_process(*arguments)
    unusual_tensors_work(*arguments)
    dist.destroy_process_group()


CPUS = [torch.device("cpu")] * 3


@pytest.mark.parametrize(("size", "backend"), [(1, "gloo"), (2, "cpu:gloo,cuda:gloo"), (3, "gloo")])
def test_ranks_match_one_process(tmp_path, size, backend):
    mp.spawn(start, (size, backend, CPUS, tmp_path / "store", everything, 120), size)


@pytest.mark.streams
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.real)])
def test_ranks_on_gpus_match_one_process(tmp_path, gpu, backend):
    """Two ranks share a lone GPU, except with NCCL, which does not allow that."""
    count = torch.cuda.device_count()
    size = min(count, 2) if backend == "nccl" else 2
    devices = [gpu, torch.device("cuda", (gpu.index + 1) % count)]
    mp.spawn(start, (size, backend, devices, tmp_path / "store", everything, 120), size)


def one_rank_stalls(rank, size, mine, device):
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed out|closed|reset"):
            keel.distributed.gather(torch.zeros(1), group=group)
    else:
        time.sleep(4)
    dist.barrier()
    os._exit(0)  # The broken group cannot be shut down in order.


def test_a_lost_rank_raises(tmp_path):
    mp.spawn(start, (2, "gloo", CPUS, tmp_path / "store", one_rank_stalls, 120), 2)


def test_the_ranks_agree_through_a_device_that_the_group_decides(monkeypatch):
    class Ballots:
        def to(self, device):
            raise LookupError(device)

    for name in ("get_rank", "get_world_size"):
        monkeypatch.setattr(dist, name, lambda group: 1)
    for config, device in [
        ("cpu:gloo,cuda:nccl", "cpu"),
        ("cuda:nccl", "cuda"),
        ("cpu:gloo", "cpu"),
    ]:
        monkeypatch.setattr(dist, "get_backend_config", lambda group, config=config: config)
        with pytest.raises(LookupError, match=device):
            Collectives(None).share_proposals(Ballots())
