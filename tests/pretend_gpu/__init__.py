"""A stand-in for CUDA, so that tests without a GPU can walk the code that needs one. It proves logic, never speed.

Tensors live on the CPU and only claim to be on a GPU, and Triton runs in its interpreter. Importing this package turns
it on for the rest of the process, so it gets processes of its own:

    PYTHONPATH=tests python -m pytest -p pretend_gpu.plugin tests/gpu/test_gpu.py tests/gpu/pretend_gpu_checks.py
    PYTHONPATH=tests python -m pretend_gpu.command pretrain DIR

It fails where CUDA would, or might: on tensors of two devices in one operation, on a wait for the device or a copy
from pageable memory during a capture, on memory that another stream has not finished with, and when the device is
full. A replayed graph repeats the captured kernels with the host's values as they were.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import

from pretend_gpu import patches
from pretend_gpu.device import gpu

__all__ = ["gpu"]

patches.install()
