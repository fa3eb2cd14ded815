"""Streams, CUDA graphs, PyTorch's allocator and several GPUs."""

import gc

import pytest
import torch
import torch.nn.functional as F
from helpers import every_function, run_python, sample, with_gradient
from torch.testing import assert_close

import keel


@pytest.mark.streams
@every_function
def test_work_goes_to_the_current_stream(gpu, function):
    x, y = sample(gpu)
    want = with_gradient(function, x, y)
    stream = torch.cuda.Stream(gpu)
    stream.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.stream(stream):
        # Keel writes the input too, so it is there only for work that is ordered after that.
        got = with_gradient(function, keel.gather_rows(x, torch.arange(6, device=gpu)), y)
        got = [value.cpu() for value in got]
    assert_close(got, [value.cpu() for value in want], rtol=0, atol=0)


@pytest.mark.streams
def test_the_simulator_shows_a_missing_dependency(gpu, simulator):
    x, y = sample(gpu)
    with torch.cuda.stream(stream := torch.cuda.Stream(gpu)):
        rows = keel.gather_rows(x, y)
    assert not torch.equal(rows.cpu(), x[y].cpu())
    simulator.take_violations()  # It may also have been unwritten.
    stream.synchronize()
    assert torch.equal(rows.cpu(), x[y].cpu())


AN_OVERRUN = """
import torch, keel
x, y = torch.zeros(6, 8, device="cuda:1"), torch.arange(6, device="cuda:1")
x.untyped_storage().resize_(64)
keel.cross_entropy(x, y)
"""


def test_the_simulator_shows_unwritten_results_and_overruns(gpu, simulator):
    torch.empty(3, device=gpu).sum()
    assert simulator.take_violations() == ["aten.sum.dim_IntList read uninitialised memory"]
    assert "out of bounds" in run_python("-c", AN_OVERRUN, fails=True)


@pytest.mark.streams
@every_function
def test_cuda_graphs_on_a_side_stream(gpu, function):
    x, y = sample(gpu)
    with torch.cuda.device(gpu):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            with_gradient(function, x, y)
        # On a stream that Keel first sees during the capture.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            captured = with_gradient(function, x, y)
        x.detach().normal_()
        graph.replay()
    keel.check()
    assert_close(captured, with_gradient(function, x, y))


@pytest.mark.streams
def test_a_fault_in_a_replayed_graph_is_raised_by_check(gpu):
    x, y = sample(gpu)
    with torch.cuda.device(gpu), torch.no_grad():
        keel.cross_entropy(x, y)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            keel.cross_entropy(x, y)
        y[3] = 8
        graph.replay()
    with pytest.raises(keel.OutOfRangeError, match=r"labels\[3\] = 8"):
        keel.check()


def test_a_gpu_fault_leaves_the_gradient_harmless_and_raises_at_a_later_call(gpu):
    x, y = sample(gpu)
    loss = keel.cross_entropy(x, y + 6)
    loss.backward()
    assert loss.isnan()
    assert not x.grad[2].any()
    with pytest.raises(keel.OutOfRangeError, match=r"labels\[2\] = 8"):
        keel.gather_rows(x, y)
    keel.check()


@pytest.mark.streams
def test_workspace_comes_from_pytorchs_allocator_and_running_out_is_survived(gpu):
    x, y = torch.randn(200, 16, device=gpu), torch.arange(200, device=gpu) % 9
    want = keel.contrastive_loss(x, y)
    gc.collect()  # Tracebacks of earlier tests hold tensors.
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    keel.contrastive_loss(x, y)
    assert torch.cuda.memory_allocated(gpu) == before
    assert torch.cuda.max_memory_allocated(gpu) >= before + x.nbytes

    wide = torch.zeros(1, 1, device=gpu).expand(200, 1 << 28)  # 200 GiB once it is dense.
    with pytest.raises(torch.OutOfMemoryError):
        keel.contrastive_loss(wide, y)
    assert keel.contrastive_loss(x, y) == want


@pytest.mark.streams
@every_function
def test_no_call_waits_or_leaves_its_gpu(gpu, simulator, function):
    x, y = sample(gpu)
    with_gradient(function, x, y)  # The first call on a stream makes its context.
    with simulator.counting(gpu) as counts:
        with_gradient(function, x, y)
    assert counts.waits == 0
    assert {where for where, _ in counts.launches} == {gpu.index}


class Classifier(torch.nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.layer, self.loss = torch.nn.Linear(8, 100), loss

    def forward(self, x, y):
        return self.loss(self.layer(x), y, reduction="none")


def test_data_parallel_with_an_uneven_batch(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gpus = [gpu.index, (gpu.index + 1) % torch.cuda.device_count()]
    x, y = torch.randn(9, 8), torch.randint(100, (9,))
    theirs, ours = Classifier(F.cross_entropy), Classifier(keel.cross_entropy)
    ours.load_state_dict(theirs.state_dict())
    parallel = torch.nn.DataParallel(ours.to(gpu), device_ids=gpus)
    losses = parallel(x.to(gpu), y.to(gpu)), theirs(x, y)
    for loss in losses:
        loss.sum().backward()
    assert_close(*losses, check_device=False)
    assert_close(ours.layer.weight.grad, theirs.layer.weight.grad, check_device=False)

    y[7] = 100
    with pytest.raises(keel.OutOfRangeError, match=rf"on cuda:{gpus[1]}: labels\[2\] = 100"):
        parallel(x.to(gpu), y.to(gpu))
        keel.check()


ON_GPUS_1_AND_2 = """
import simulated_gpus, torch, keel
class Model(torch.nn.Linear):
    def forward(self, x, y):
        return keel.cross_entropy(super().forward(x), y, reduction="none")
torch.cuda.set_device(1)
model = torch.nn.DataParallel(Model(4, 3).cuda(), device_ids=[1, 2])
model(torch.randn(9, 4).cuda(), torch.randint(3, (9,)).cuda()).sum().backward()
keel.check(), keel.devices()
print("started", [gpu for gpu in range(4) if simulated_gpus.started(gpu)])
"""


@pytest.mark.streams
def test_gpu_0_stays_unstarted(simulator):
    assert "started [1, 2]" in run_python("-c", ON_GPUS_1_AND_2)


A_STREAM_THAT_IS_GONE = """
import ctypes, torch, keel
cuda, handle = ctypes.CDLL(None), ctypes.c_void_p()
torch.cuda.set_device(1)
x, y = torch.zeros(2, 3).cuda(), torch.tensor([0, 3]).cuda()
cuda.cudaStreamCreateWithFlags(ctypes.byref(handle), 0)
with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
    keel.cross_entropy(x, y)
cuda.cudaStreamDestroy(handle)
"""


@pytest.mark.streams
def test_a_fault_outlives_its_stream_and_is_reported_at_exit(simulator):
    assert "labels[1] = 3 is outside" in run_python("-c", A_STREAM_THAT_IS_GONE)
