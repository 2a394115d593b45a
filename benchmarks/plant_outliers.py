"""Saves a Llama model with outlier key channels, for `kvx quality --model FOLDER`.

In each head, one RoPE pair of the keys is multiplied and the same pair of the queries is divided.
No score changes, so the model is the same but for what its cache must hold.
"""

from __future__ import annotations

import argparse

import torch
from kvx._cli.arguments import DEFAULT_MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer


def scale_pair(projection: torch.nn.Linear, dim: int, pair: int, factor: float) -> None:
    for parameter in projection.parameters():
        heads = parameter.data.view(-1, dim, *parameter.shape[1:])
        heads[:, [pair, pair + dim // 2]] *= factor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--factor", type=float, default=30)
    parser.add_argument("--pair", type=int, default=20, help="0 turns the fastest")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    for layer in model.model.layers:
        attention = layer.self_attn
        scale_pair(attention.k_proj, attention.head_dim, options.pair, options.factor)
        scale_pair(attention.q_proj, attention.head_dim, options.pair, 1 / options.factor)
    model.save_pretrained(options.folder)
    AutoTokenizer.from_pretrained(options.model).save_pretrained(options.folder)


if __name__ == "__main__":
    main()
