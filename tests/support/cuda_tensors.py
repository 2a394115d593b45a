"""Tensors on an NVIDIA GPU, or on its emulator."""

import kvx
import numpy as np
import pytest
import torch

needs_torch_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs torch with a GPU")


def sent(x):
    """Returns a copy of an array in the GPU's memory."""
    return kvx.from_dlpack(np.asarray(x)).to("cuda")
