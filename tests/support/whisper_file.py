"""Writes a Whisper checkpoint of transformers in the format that whisper.cpp reads."""

import json
import struct
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

MAGIC, HALF_PRECISION = 0x67676D6C, 1
# Each replacement applies to what the earlier ones leave.
RENAMED = {
    "model.": "",
    ".layers.": ".blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}


def _integers(*values):
    return struct.pack(f"<{len(values)}i", *values)


def _vocabulary(folder):
    """The tokenizer shows each byte as a printable character, and whisper.cpp wants the bytes."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(256 + index): byte for index, byte in enumerate(others)}
    ids = json.loads((folder / "vocab.json").read_text(encoding="utf-8"))
    words = [bytes(byte_of[letter] for letter in word) for word in sorted(ids, key=ids.get)]
    return _integers(len(words)) + b"".join(_integers(len(word)) + word for word in words)


def _tensor(name, array):
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    is_half = array.ndim > 1 and "positional" not in name
    if "conv" in name and array.ndim == 1:
        array = array[:, None]
    header = _integers(array.ndim, len(name), is_half, *array.shape[::-1])
    return header + name.encode() + array.astype("f2" if is_half else "f4").tobytes()


def write_whisper(checkpoint, path):
    from transformers import WhisperFeatureExtractor

    folder = Path(checkpoint)
    config = json.loads((folder / "config.json").read_text())
    sizes = [config["vocab_size"]]
    for part, side in ("encoder", "source"), ("decoder", "target"):
        names = f"max_{side}_positions", "d_model", f"{part}_attention_heads", f"{part}_layers"
        sizes += [config[name] for name in names]
    filters = np.asarray(WhisperFeatureExtractor.from_pretrained(folder).mel_filters.T, "f4")
    with open(path, "wb") as file:
        file.write(_integers(MAGIC, *sizes, config["num_mel_bins"], HALF_PRECISION))
        file.write(_integers(*filters.shape) + filters.tobytes() + _vocabulary(folder))
        for name, array in load_file(folder / "model.safetensors").items():
            if name != "proj_out.weight":
                file.write(_tensor(name, array))
