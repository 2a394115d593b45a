"""kvx.transformers.Pool."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from .._adapter.fed_ids import FedIds
from .._adapter.origin import Origin
from .._adapter.pool import Memory, Request, SharedPool, warn_of_no_reuse
from .._arguments import Path, Salt, salt_bytes
from .._cache import Stats
from .._stores.names import SALT_SEPARATOR
from ._cache import Cache
from ._drafts import leaving_out_held_tokens
from ._host_adapter import ADAPTER
from ._implementation import choose_fusing_implementation
from ._request import GenerateCall, unwrapped
from ._states import join_states, read_states, write_states

# No prompt starts with this id. `generate` thus reuses nothing of a row whose origin has it.
_NO_ID = -2


class Pool:
    """One memory budget and one set of prefixes for all of a model's requests.

    Threads may share a pool. It reads the model's weights once, and again only after they have
    changed. A model with eager attention is switched to one that gives the same results, and fuses.

    Args:
        model: A transformers model that generates text.
        **options: Those of `kvx.Cache`. The format and the device are by default the model's, and
            the precision is "fast" for a quantized format. With `window` and `sink_tokens`, `shift`
            is True by default if the model allows it.

    Raises:
        TypeError: `model` is not a transformers model, or an option is unknown or of a wrong type.
        ValueError: An option has a wrong value, or the model has an encoder or no attention.

    Example:
        pool = kvx.transformers.Pool(model, format="int8", memory_limit="2GiB")
        tokens = pool.generate(**inputs, max_new_tokens=100)
    """

    def __init__(self, model: Any, **options: Any) -> None:
        ADAPTER.check_model("Pool", model)
        if model.config.is_encoder_decoder:
            raise ValueError(
                f"Pool: {model.config.model_type} has an encoder, so its requests share no prefix. "
                "Use kvx.transformers.Cache."
            )
        self._shared = SharedPool(ADAPTER, model, options)
        choose_fusing_implementation(unwrapped(model))

    def generate(self, *arguments: Any, salt: Salt = None, **keywords: Any) -> Any:
        """Generate as the model does, but reuse what the pool has of each row, and add to it.

        A call that can reuse nothing, such as one with `inputs_embeds`, warns and still runs.

        Args:
            *arguments, **keywords: Those of `model.generate`, without a cache.
            salt: Only requests with the same salt share prefixes. Give each tenant its own.
                Images and sounds need none.

        Returns:
            What `model.generate` returns.

        Raises:
            ValueError: A cache is given, or `use_cache` is False.
            kvx.CacheFullError: The running requests do not fit within `memory_limit`.
        """
        shared = self._shared
        salt = salt_bytes("generate", salt) + _autocast_mark(shared.model.device.type)
        call = GenerateCall(shared.model, arguments, keywords)
        memory = shared.memory()
        if reason := call.why_unshared or shared.why_unshared(memory, call.longest_first_pass):
            warn_of_no_reuse(reason)
            return shared.model.generate(**call.keywords, cache=self._empty_cache(memory))

        is_alone = len(call.prompts) * call.repeats == 1 and not call.paddings[0]
        requests = []
        for row, prompt in enumerate(call.prompts):
            request = Request(shared, memory, prompt, salt, call.spans(row))
            request.cache._batch.keeps_cache = True
            request.read_prompt(functools.partial(call.feed, row, request.cache), not is_alone)
            requests.append(request)
        cache = requests[0].cache if is_alone else self._joined(memory, call, requests)
        for request in requests:
            request.cache = None

        with contextlib.ExitStack() as stack:
            if call.has_drafts:
                stack.enter_context(leaving_out_held_tokens(call.model, cache))
            result = shared.model.generate(**call.keywords_for_the_rest(), cache=cache)
        _finish(call, memory, requests, cache, getattr(result, "sequences", result))
        return result

    def _empty_cache(self, memory: Memory) -> Cache:
        cache = self._shared.empty_cache(memory)
        cache._batch.keeps_cache = True
        return cache

    def _joined(self, memory: Memory, call: GenerateCall, requests: list[Request]) -> Cache:
        """A cache with the rows that `generate` will have, each without its last token."""
        cache = self._empty_cache(memory)
        cache._batch.is_pooled = True
        columns = call.ids.shape[1] - 1
        if columns > 0:
            rows = [request.cache for request in requests for _ in range(call.repeats)]
            cache._batch.adopt_rows([row._batch.sequences[0].fork() for row in rows], columns)
            write_states(cache, join_states([read_states(row, 0) for row in rows]), columns)
        return cache

    def match(self, tokens: Any, *, salt: Salt = None) -> Cache:
        """Do what `kvx.transformers.match` does, within the pool. `publish` takes the result.

        Args:
            tokens: The prompt's ids, [tokens] or [1, tokens].
            salt: Only prefixes that were published with the same salt match.

        Returns:
            A cache with one row, which holds the longest known prefix.

        Raises:
            TypeError: `tokens` is not one list of ids.
            ValueError: The model can share no prefix.
        """
        return self._shared.match(tokens, salt)

    def load(self, path: Path) -> Cache:
        """Do what `kvx.transformers.load` does, within the pool.

        Args:
            path: A snapshot in the pool's formats.

        Returns:
            A cache with one row, which holds the snapshot's tokens.

        Raises:
            kvx.SnapshotError: The file is missing or damaged, or is for another model or format.
            ValueError: No snapshot can hold all of the model's state.
        """
        cache = self._shared.load(path)
        cache._batch.keeps_cache = True
        return cache

    def stats(self) -> Stats:
        """Report the memory in use.

        Returns:
            The figures for all requests and prefixes. `prefix_hit_tokens` counts what was reused.
        """
        return self._shared.stats()


def _autocast_mark(device_type: str) -> bytes:
    """What the salt gains under autocast, where the model makes other keys than without it."""
    is_available = torch.amp.is_autocast_available(device_type)
    if not is_available or not torch.is_autocast_enabled(device_type):
        return b""
    return SALT_SEPARATOR + f"autocast to {torch.get_autocast_dtype(device_type)}".encode()


def _finish(
    call: GenerateCall, memory: Memory, requests: list[Request], cache: Cache, sequences: Any
) -> None:
    """Publish the answers, and leave a cache that a caller can go on with."""
    batch = cache._batch
    origins = [Origin(FedIds.of([_NO_ID]), memory.maker)] * len(batch.sequences)
    # The rows of a beam search are not those that it returns.
    answers = [] if call.has_beams else sequences[:, call.ids.shape[1] :].cpu().numpy()
    for row, answer in enumerate(answers):
        request = requests[row // call.repeats]
        ends = np.flatnonzero(np.isin(answer, call.end_ids()))
        # Only padding comes after the first id that ends a text.
        request.publish_answer(cache, row, answer[: ends[0] + 1] if len(ends) else answer)
        if not batch.paddings:
            origins[row] = Origin(FedIds.of(np.concatenate([request.prompt, answer])), memory.maker)
    batch.origins = origins or batch.origins
    batch.position_offset = call.position_offset()
    batch.is_pooled = False
