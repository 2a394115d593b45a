"""Pretrained models from the Hugging Face hub."""

import errno
import functools
import socket

import pytest

from support.programs import skip_outside_ci

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
MODEL_FILES = ["*.json", "*.txt", "*.model", "model.safetensors"]
REFUSALS = 401, 403, 404  # The model is private, gated or unknown.


@functools.cache
def model_folder(name, **options):
    """Downloads a model once, and returns its folder. The options are for `snapshot_download`.

    The test skips if the hub refuses the model. With no network and no copy on disk it also skips,
    except in CI. Any other error fails it.
    """
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=MODEL_FILES, **options)
    except Exception as error:
        if status := _refusal_status(error):
            pytest.skip(f"the hub refused {name} with HTTP {status}")
        if _is_offline(error):
            skip_outside_ci(f"needs the network to download {name}")
        raise


def _refusal_status(error):
    """Returns the HTTP status of the refusal that caused an error, or None."""
    from huggingface_hub.errors import HfHubHTTPError

    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in REFUSALS:
            return error.response.status_code
        error = error.__cause__
    return None


def _is_offline(error):
    """Says whether an error comes from having no way to the hub, unlike a broken download."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    no_route = errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ECONNREFUSED
    while error is not None:
        if isinstance(error, OfflineModeIsEnabled | socket.gaierror):
            return True
        if isinstance(error, OSError) and error.errno in no_route:
            return True
        # The HTTP client keeps the socket's error only as the context of its own.
        error = error.__cause__ or error.__context__
    return False
