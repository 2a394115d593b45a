"""Writes a Llama with random weights as a GGUF file, for llama.cpp."""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    vocabulary: int
    head_dim: int = 64
    is_quantized: bool = True  # as Q8_0, for which ggml also rounds the activations to 8 bits


SHAPES = {
    "tiny": Shape(layers=2, heads=4, kv_heads=2, hidden=256, vocabulary=512, is_quantized=False),
    "llama-3.2-1b": Shape(layers=16, heads=32, kv_heads=8, hidden=8192, vocabulary=128256),
}


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The words are "w4", "w5" and so on, so that any output is valid text."""
    kind = gguf.TokenType
    special = {
        "<unk>": kind.UNKNOWN,
        "<s>": kind.CONTROL,
        "</s>": kind.CONTROL,
        "<0x0A>": kind.BYTE,
    }
    words = [f"▁w{index}" for index in range(len(special), size)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*special, *words])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([*special.values(), *[kind.NORMAL] * len(words)])


def add_weights(writer: gguf.GGUFWriter, shape: Shape) -> None:
    random = np.random.default_rng(0)
    width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def add_matrix(name: str, rows: int, columns: int) -> None:
        """Writes the codes directly. Their factor keeps the activations near unit size."""
        groups = random.integers(0, 256, (rows, columns // 32, 34), np.uint8)
        groups[..., :2] = np.array([1 / 74 / columns**0.5], np.float16).view(np.uint8)
        codes, q8_0 = groups.reshape(rows, -1), gguf.GGMLQuantizationType.Q8_0
        if shape.is_quantized:
            writer.add_tensor(f"{name}.weight", codes, raw_dtype=q8_0)
        else:
            writer.add_tensor(f"{name}.weight", gguf.dequantize(codes, q8_0))

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    add_matrix("token_embd", shape.vocabulary, width)
    add_norm("output_norm")
    for layer in range(shape.layers):
        add_norm(f"blk.{layer}.attn_norm")
        add_matrix(f"blk.{layer}.attn_q", width, width)
        add_matrix(f"blk.{layer}.attn_k", kv_width, width)
        add_matrix(f"blk.{layer}.attn_v", kv_width, width)
        add_matrix(f"blk.{layer}.attn_output", width, width)
        add_norm(f"blk.{layer}.ffn_norm")
        add_matrix(f"blk.{layer}.ffn_gate", shape.hidden, width)
        add_matrix(f"blk.{layer}.ffn_up", shape.hidden, width)
        add_matrix(f"blk.{layer}.ffn_down", width, shape.hidden)


def write(shape: Shape, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(131072)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.heads * shape.head_dim)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, shape.vocabulary)
    add_weights(writer, shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    write(SHAPES[arguments.shape], arguments.path)
