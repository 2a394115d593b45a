"""kvx on an NVIDIA GPU, against torch and FlashInfer. The whole model needs 60 GiB there."""

from __future__ import annotations

import argparse
import sys

import torch
from gpu_attention import decode, prefill, steps
from gpu_model import model
from kvx._bench.machine import print_machine


def main() -> None:
    parts = {part.__name__: part for part in (decode, steps, prefill, model)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU, and a torch that was built for CUDA.")
    print_machine("cuda:0")
    for name in options.parts:
        try:
            parts[name](options.rounds)
        except torch.OutOfMemoryError:
            print(f"\nThe part {name} does not fit in this GPU's memory.")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
