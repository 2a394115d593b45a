"""Requests join and leave a running batch. Each step mixes prompts and single tokens.

A request is let in only if the cache has room for all of it, so no step ever fails.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import kvx
import numpy as np
import toy_model

CHUNK = 16  # the most prompt tokens that a request feeds in one step


@dataclass
class Request:
    seq: kvx.Sequence
    prompt: list[int]
    wanted: int
    answer: list[int] = field(default_factory=list)

    def unread(self) -> list[int]:
        return (self.prompt + self.answer)[len(self.seq) :]

    def tokens_to_come(self, block_size: int) -> int:
        """The room that the request will still take. A sequence takes it in whole blocks."""
        blocks = math.ceil((len(self.prompt) + self.wanted) / block_size)
        return (blocks - math.ceil(len(self.seq) / block_size)) * block_size


def have_room(cache: kvx.Cache, requests: list[Request]) -> bool:
    needed = sum(request.tokens_to_come(cache.block_size) for request in requests)
    return needed <= cache.stats().available_tokens


def step(cache: kvx.Cache, running: list[Request]) -> None:
    batch = cache.batch(request.seq for request in running)
    chunks = [request.unread()[:CHUNK] for request in running]
    counts = [len(chunk) for chunk in chunks]
    positions = [seq.position + np.arange(n) for seq, n in zip(batch, counts, strict=True)]
    logits = toy_model.logits(
        [token for chunk in chunks for token in chunk],
        np.concatenate(positions),
        lambda layer, q, k, v: batch.attend(layer, q, k=k, v=v, counts=counts),
    )
    for request, end in zip(running, np.cumsum(counts), strict=True):
        if not request.unread():
            request.answer.append(int(logits[end - 1].argmax()))


def serve(cache: kvx.Cache, jobs: list[tuple[list[int], int]], seats: int) -> list[list[int]]:
    requests = [Request(cache.sequence(), prompt, wanted) for prompt, wanted in jobs]
    waiting, running = deque(requests), []
    while waiting or running:
        while waiting and len(running) < seats and have_room(cache, [*running, waiting[0]]):
            running.append(waiting.popleft())
        if not running:
            raise ValueError("The next request does not fit even alone. Raise memory_limit.")
        step(cache, running)
        for request in running:
            if len(request.answer) == request.wanted:
                request.seq.free()  # its blocks serve the next request
        running = [request for request in running if len(request.answer) < request.wanted]
    return [request.answer for request in requests]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    jobs = [(rng.integers(0, 24, length).tolist(), 3 + length % 11) for length in range(1, 60, 7)]
    shape = toy_model.LAYERS, toy_model.KV_HEADS, toy_model.DIM
    cache = kvx.Cache(*shape, format="float32", memory_limit="256KiB")
    answers = serve(cache, jobs, seats=8)
    assert answers == serve(cache, jobs, seats=1) and cache.stats().used_bytes == 0
    print(f"{len(answers)} requests, with the same answers as one at a time")
