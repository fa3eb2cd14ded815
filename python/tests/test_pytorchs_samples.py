"""The samples that PyTorch tests its own losses with, from the installed package."""

import pytest
import torch
import torch.nn.functional as F

import keel

pytest.importorskip("expecttest")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CLOSE = {torch.float32: 1e-5, torch.float64: 1e-11}


def compare(ours, theirs, arguments, options, device, dtype):
    def run(function, where):
        def move(x):
            return x.detach().to(where).requires_grad_(x.requires_grad) if torch.is_tensor(x) else x

        moved = [move(x) for x in arguments]
        value = function(*moved, **{name: move(x) for name, x in options.items()})
        leaves = [x for x in moved if torch.is_tensor(x) and x.requires_grad]
        return value, torch.autograd.grad(value.sum(), leaves)

    got, want = run(ours, device), run(theirs, "cpu")
    tolerance = {"rtol": CLOSE[dtype], "atol": CLOSE[dtype]}
    # Where a mean has nothing to divide by, PyTorch's gradient can be NaN. Keel's is 0.
    want = want[0], tuple(grad.nan_to_num() for grad in want[1])
    torch.testing.assert_close(got, want, **tolerance, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", CLOSE)
@pytest.mark.parametrize("name", ["cross_entropy", "nll_loss"])
def test_opinfo(device, name, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (info for info in op_db if info.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 15
    for each in samples + [each.noncontiguous() for each in samples]:
        compare(
            getattr(keel, name),
            getattr(F, name),
            [each.input, *each.args],
            each.kwargs,
            device,
            dtype,
        )


@pytest.mark.parametrize("dtype", CLOSE)
@pytest.mark.parametrize("name", ["CrossEntropyLoss", "NLLLoss"])
def test_moduleinfo(device, name, dtype):
    from torch.testing._internal.common_modules import module_db

    (info,) = (info for info in module_db if info.module_cls is getattr(torch.nn, name))
    samples = info.module_inputs_func(
        info, device="cpu", dtype=dtype, requires_grad=True, training=False
    )
    assert len(samples) > 15
    for each in samples:
        made, given = each.constructor_input, each.forward_input
        ours, theirs = (
            getattr(where, name)(*made.args, **made.kwargs) for where in (keel, torch.nn)
        )
        assert list(ours.state_dict()) == list(theirs.state_dict())
        compare(ours.to(device), theirs, given.args, given.kwargs, device, dtype)
