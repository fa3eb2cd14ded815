"""Runs torchvision's RAFT on scikit-image's stereo pair, with its own dense volume and with Keel.

It prints the difference in flow, and the peak memory of both forms: the process's resident memory
on the CPU, and PyTorch's allocations on a GPU. At 1080p the dense form needs about 10 GB. Without
--weights the model is random, which changes the flow and not the memory.

The pair is Middlebury 2014 "Motorcycle" (Scharstein et al.).
"""

import argparse
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from skimage import data
from torchvision.models.optical_flow import raft_large, raft_small

import keel


def estimate(options: argparse.Namespace, with_keel: bool) -> tuple[np.ndarray, int]:
    """Returns the flow, and the peak memory in MiB."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pair = torch.from_numpy(np.stack(data.stereo_motorcycle()[:2])).permute(0, 3, 1, 2).contiguous()
    pair = F.interpolate(pair / 127.5 - 1, options.size, mode="bilinear", antialias=True)

    torch.manual_seed(0)
    build, radius = (raft_small, 3) if options.small else (raft_large, 4)
    model = build(corr_block=keel.CorrBlock(radius=radius) if with_keel else None)
    if options.weights:
        model.load_state_dict(torch.load(options.weights, map_location="cpu"))
    with torch.inference_mode():
        flows = model.to(device).eval()(*pair.to(device).split(1), options.iterations)

    flow = flows[-1][0].cpu().numpy()
    if device == "cuda":
        return flow, torch.cuda.max_memory_allocated() >> 20
    return flow, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, nargs=2, default=[1080, 1920], help="height and width: multiples of 8"
    )
    parser.add_argument("--iterations", type=int, default=12)
    parser.add_argument("--small", action="store_true", help="raft_small, and not raft_large")
    parser.add_argument("--weights", help="a checkpoint file of torchvision's for that model")
    options = parser.parse_args()

    flows = []
    for name, with_keel in (("dense", False), ("Keel", True)):
        # A process for each form, so that each has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            flow, peak = process.submit(estimate, options, with_keel).result()
        print(f"{name}: peak memory {peak} MiB", flush=True)
        flows.append(flow)
    largest, difference = (np.hypot(*flow).max() for flow in (flows[0], flows[1] - flows[0]))
    print(f"the flow is up to {largest:.3g} pixels, and the two differ by at most {difference:.2g}")


if __name__ == "__main__":
    main()
