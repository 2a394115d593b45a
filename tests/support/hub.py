"""Pretrained models from the Hugging Face hub."""

import functools

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@functools.cache
def _download(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
        )
    except Exception as error:
        return error


def model_folder(name):
    folder = _download(name)
    if isinstance(folder, Exception):
        pytest.skip(f"the hub refused {name}: {type(folder).__name__}")
    return folder
