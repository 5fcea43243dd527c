"""PyTorch execution modes. All use the channels-last layout and a fused optimizer.

f32: eager.
bf16: eager under autocast.
library: bf16, with the heads and losses of lightly or pytorch-metric-learning.
compiled: bf16 with torch.compile, and on a GPU with CUDA graphs.
"""

import torch

from benchmarks.constants import STEPS_PER_ROUND

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUT = {"device": DEVICE, "memory_format": torch.channels_last}
torch.backends.cudnn.benchmark = True
# Under Python 3.14's default, forkserver, each DataLoader worker would import PyTorch again.
torch.multiprocessing.set_start_method("fork", force=True)


def prepare_network(network, mode):
    """Moves `network` to the device, and compiles it if `mode` is "compiled"."""
    network = network.to(**LAYOUT)
    if mode == "compiled":
        network.compile(mode="reduce-overhead" if DEVICE == "cuda" else None)
    return network


def enable_autocast(mode):
    return torch.autocast(DEVICE, torch.bfloat16, enabled=mode != "f32")


def make_random_images(batch_size, image_size):
    return torch.randn(batch_size, 3, image_size, image_size).to(**LAYOUT)


def apply_gradients(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def synchronize_device():
    getattr(torch, DEVICE).synchronize()


def make_step_round(run_step, batch_size):
    """Returns a round of steps. The host waits for the device only at its end."""

    def run_round():
        for _ in range(STEPS_PER_ROUND):
            torch.compiler.cudagraph_mark_step_begin()
            run_step()
        synchronize_device()
        return STEPS_PER_ROUND * batch_size, {}

    return run_round
