"""Greedy decoding that verifies a whole tree of guesses in each step, with numpy alone."""

import kvx
import numpy as np
import toy_model

BRANCHES = (3, 2, 1)  # guesses for each node, at each depth


def forward(seq: kvx.Sequence, tokens: list[int], mask: np.ndarray | None = None) -> list[int]:
    """Stores the tokens, and returns the model's choice after each."""
    depths = np.arange(len(tokens)) if mask is None else mask.sum(1) - 1
    positions = seq.position + depths

    def attend(layer: int, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        return seq.attend(layer, q, k=k, v=v, mask=mask, positions=positions)

    return toy_model.logits(tokens, positions, attend).argmax(1).tolist()


def greedy(seq: kvx.Sequence, prompt: list[int], count: int) -> list[int]:
    answer = forward(seq, prompt)[-1:]
    while len(answer) < count:
        answer += forward(seq, answer[-1:])
    return answer


def draft(root: int) -> tuple[list[int], np.ndarray]:
    """The tree's tokens, parents first, and the mask that shows each node its ancestors."""
    tokens, paths = [root], [[0]]
    for node, path in enumerate(paths):
        if len(path) <= len(BRANCHES):
            for guess in toy_model.guesses(tokens[node])[: BRANCHES[len(path) - 1]]:
                paths.append([*path, len(tokens)])
                tokens.append(guess)
    return tokens, np.array([np.isin(range(len(tokens)), path) for path in paths])


def speculative(seq: kvx.Sequence, prompt: list[int], count: int) -> tuple[list[int], int]:
    answer, steps = forward(seq, prompt)[-1:], 1
    while len(answer) < count:
        tokens, mask = draft(answer[-1])
        choices = forward(seq, tokens, mask)
        paths = [np.flatnonzero(row) for row in mask]
        right = [p for p in paths if [tokens[i] for i in p[1:]] == [choices[i] for i in p[:-1]]]
        path = max(right, key=len)
        seq.accept(len(tokens), path)
        answer += [choices[node] for node in path]
        steps += 1
    return answer[:count], steps


if __name__ == "__main__":
    shape = toy_model.LAYERS, toy_model.KV_HEADS, toy_model.DIM
    cache = kvx.Cache(*shape, format="float32", window=[12, None])
    prompt = [3, 1, 4, 1, 5, 9, 2, 6]
    answer, steps = speculative(cache.sequence(), prompt, 60)
    assert answer == greedy(cache.sequence(), prompt, 60)
    print(f"60 tokens in {steps} steps, equal to greedy decoding: {answer}")
