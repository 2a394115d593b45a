"""kvx quality: running the model with each setting, and with an unquantized cache for reference."""

from __future__ import annotations

import argparse
import itertools
import math
from dataclasses import dataclass
from typing import Any

from ..transformers import Cache, _first_chunk  # first, as it explains a missing extra

# isort: split
import numpy as np
import torch
import transformers
from tqdm import tqdm

from .. import _core
from .._sparse import is_sketch
from . import arguments, models
from .arguments import Setting
from .errors import UserError, as_user_errors
from .quality import DEFAULT_FORMATS, Result

CHUNK = 256  # the tokens whose logits exist at once
MIN_TOKENS = 64
DEFAULT_TOKENS = 1024
DEFAULT_SKETCH_TOKENS = 4096
DEFAULT_SKETCH_FORMAT = "int8"
MAX_CHARACTERS_PER_TOKEN = 32
# The formats that --scales calibrates, and the code that a head's greatest magnitude gets in each.
GREATEST_CODES = {"int8": 127, "fp8": 448}


@dataclass
class Tally:
    """Sums over the scored tokens."""

    tokens: int = 0
    kl: float = 0.0
    agreements: int = 0
    loss: float = 0.0
    reference_loss: float = 0.0

    def add(self, predicted: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> None:
        """`predicted` and `reference` are log-probabilities, [tokens, vocabulary]."""
        self.tokens += len(targets)
        terms = torch.where(reference > -math.inf, reference.exp() * (reference - predicted), 0)
        self.kl += float(terms.sum(1).double().sum())
        self.agreements += int((predicted.argmax(1) == reference.argmax(1)).sum())
        self.loss -= float(predicted.gather(1, targets[:, None]).sum())
        self.reference_loss -= float(reference.gather(1, targets[:, None]).sum())

    def mean_kl(self) -> float:
        return max(self.kl / self.tokens, 0)  # rounding can make the sum negative

    def agreement(self) -> float:
        return self.agreements / self.tokens

    def perplexity(self, loss: float) -> float:
        return math.exp(min(loss / self.tokens, 700))  # more would overflow


class Contender:
    """One setting, and its scores so far."""

    def __init__(self, setting: Setting, config: Any, options: argparse.Namespace) -> None:
        self.name = setting.name
        self.cache_options = {
            "exact_tokens": options.exact_tokens,
            "block_size": options.block_size,
            "precision": options.precision,
            **setting.options,
        }
        if is_sketch(setting.options.get("sparse")):
            self.cache_options["format"] = DEFAULT_SKETCH_FORMAT  # A setting's own comes first.
        self.is_sparse = "sparse" in setting.options
        self.text = Tally()
        self.recall = Tally()
        cache = Cache(config, **{"format": options.dtype, **self.cache_options})
        # This is the size while decoding: without a long chunk's exact copy, or what windows free.
        total = _core.steady_bytes(cache._batch.model_cache.cache._native, options.tokens)
        self._bytes_per_token = total / options.tokens

    def result(self) -> Result:
        return Result(
            setting=self.name,
            bytes_per_token=self._bytes_per_token,
            kl=self.text.mean_kl(),
            top1_agreement=self.text.agreement(),
            perplexity=self.text.perplexity(self.text.loss),
            reference_perplexity=self.text.perplexity(self.text.reference_loss),
            recall_kl=self.recall.mean_kl(),
            recall_top1_agreement=self.recall.agreement(),
            scored_tokens=self.text.tokens,
        )


class Calibration:
    """Finds static scales, from the greatest magnitude in each head."""

    def __init__(self) -> None:
        self._greatest: dict[int, Any] = {}  # for each layer, [keys and values, heads]

    def observe(self, cache: Cache, start: int, stop: int) -> None:
        sequence = cache._batch.sequences[0]
        for layer in range(cache._batch.model_cache.cache.layers):
            planes = sequence.read(layer, start, stop)
            greatest = np.array([abs(np.asarray(x)).max(axis=(0, 2)) for x in planes])
            self._greatest[layer] = np.maximum(self._greatest.get(layer, 0), greatest)

    def cache_options(self) -> dict[str, Any]:
        """For each format that takes static scales, the options of a cache that uses them."""
        options = {}
        for format, code in GREATEST_CODES.items():
            options[format] = {
                "format": format,
                "key_scale": [_scales(keys, code) for keys, _ in self._greatest.values()],
                "value_scale": [_scales(values, code) for _, values in self._greatest.values()],
            }
        return options


def _scales(magnitudes: Any, greatest_code: int) -> list[float]:
    """They are positive, and rounded to four digits for printing."""
    return [float(f"{max(x, 1e-6) / greatest_code:.4g}") for x in magnitudes]


@dataclass
class Scorer:
    """Feeds windows of tokens to the reference and to every contender, in step."""

    model: Any
    contenders: list[Contender]
    sparse_steps: int
    progress: tqdm[Any]

    def score(
        self,
        window: torch.Tensor,
        scored_from: int,
        tallies: list[Tally],
        calibration: Calibration | None = None,
    ) -> None:
        """Feed all tokens but the last, and tally the predictions made from `scored_from` on."""
        length = len(window) - 1
        # A prefill is dense, so a sparse setting is scored only on the last tokens, one by one.
        decoded_from = max(scored_from, length - self.sparse_steps)
        firsts = [decoded_from if x.is_sparse else scored_from for x in self.contenders]
        reference_cache = Cache(self.model.config)
        caches = [Cache(self.model.config, **x.cache_options) for x in self.contenders]
        runs = list(zip(self.contenders, caches, firsts, tallies, strict=True))

        edges = sorted({*range(0, length, CHUNK), scored_from, decoded_from, length})
        for start, stop in itertools.pairwise(edges):
            tokens = window[start:stop]
            targets = window[start + 1 : stop + 1]
            if any(start >= first for first in firsts):
                reference = self._predict(tokens, reference_cache, CHUNK)
            else:
                self._feed(tokens, reference_cache)
            if calibration is not None:
                calibration.observe(reference_cache, start, stop)
            for contender, cache, first, tally in runs:
                if start >= first:
                    tokens_per_call = 1 if contender.is_sparse else CHUNK
                    tally.add(self._predict(tokens, cache, tokens_per_call), reference, targets)
                else:
                    self._feed(tokens, cache)
            self.progress.update(stop - start)

    @_first_chunk.left_to_kvx()
    def _feed(self, tokens: torch.Tensor, cache: Cache) -> None:
        self.model.base_model(tokens[None], cache=cache)

    @_first_chunk.left_to_kvx()
    def _predict(self, tokens: torch.Tensor, cache: Cache, tokens_per_call: int) -> torch.Tensor:
        """Feed the tokens, and return the log-probabilities of what follows each."""
        parts = torch.split(tokens, tokens_per_call)
        logits = [self.model(part[None], cache=cache).logits[0] for part in parts]
        return torch.cat(logits).float().log_softmax(1)


def recall_window(window: torch.Tensor, vocabulary: Any, seed: int) -> tuple[torch.Tensor, int]:
    """Put random tokens into a window, and repeat them at its end.

    In a window of 1,024 there are 256 of them, repeated 641 positions later. Returns the new
    window, and the first position whose next token can be recalled.
    """
    length = len(window) - 1
    count = min(256, length // 4)
    first = min(127, length // 8)
    random = torch.from_numpy(np.random.default_rng(seed).choice(vocabulary, count))
    tokens = window[:length].clone()
    tokens[first : first + count] = random
    tokens[-count:] = random
    return tokens, length - count


def _window_length(options: argparse.Namespace, context: int | None) -> int:
    rules = [setting.options["sparse"] for setting in options.sparse]
    budget = max((x.pick_tokens + x.init_tokens + x.local_tokens for x in rules), default=0)
    tokens: int | None = options.tokens
    if tokens is None:
        least = DEFAULT_SKETCH_TOKENS if any(map(is_sketch, rules)) else DEFAULT_TOKENS
        tokens = max(least, 4 * budget)
        if context:
            tokens = min(tokens, context)
    if tokens < MIN_TOKENS or (context and tokens > context):
        limit = f" to {context:,}, the context of {options.model}" if context else " on"
        raise UserError(f"--tokens is {tokens:,} but must be from {MIN_TOKENS}{limit}.")
    if budget >= tokens:
        raise UserError(f"a budget of {budget:,} covers all {tokens:,} tokens. Raise --tokens.")
    return tokens


def _contenders(config: Any, options: argparse.Namespace) -> list[Contender]:
    named = [*(options.formats or []), *options.sparse]
    if named:
        return [Contender(setting, config, options) for setting in named]
    contenders = []
    for setting in map(arguments.formats, DEFAULT_FORMATS):
        try:
            contenders.append(Contender(setting, config, options))
        except ValueError as error:
            # A default format that the model's head size does not fit is left out.
            if "needs a multiple" not in str(error):
                raise
    return contenders


def _text_windows(text: str, tokenizer: Any, options: argparse.Namespace) -> list[torch.Tensor]:
    """Each has --tokens tokens to feed, and one more for the last of them to predict."""
    length = options.tokens
    needed = options.windows * length + 1
    enough_text = text[: MAX_CHARACTERS_PER_TOKEN * needed]
    tokens = tokenizer.encode(enough_text, add_special_tokens=False, split_special_tokens=True)
    if len(tokens) < needed:
        raise UserError(
            f"{options.text} has {len(tokens):,} tokens, but {options.windows} windows of "
            f"{length:,} need {needed:,}. Give more text, or lower --windows or --tokens."
        )
    # If the tokenizer starts a text with a special token, so does each window.
    opening = [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
    windows = []
    for start in range(0, options.windows * length, length):
        window = opening + tokens[start : start + length + 1]
        windows.append(torch.tensor(window[: length + 1]))
    return windows


@torch.inference_mode()
def measure(text: str, options: argparse.Namespace) -> tuple[list[Result], dict[str, Any]]:
    """The results, and with --scales the calibrated options. It also fills in `options.tokens`."""
    transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    config = models.load(transformers.AutoConfig.from_pretrained, options.model)
    options.tokens = _window_length(options, models.causal_context(config, options.model))
    with as_user_errors(ValueError):
        contenders = _contenders(config, options)

    tokenizer = models.load(transformers.AutoTokenizer.from_pretrained, options.model)
    windows = _text_windows(text, tokenizer, options)
    vocabulary = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    load_model = transformers.AutoModelForCausalLM.from_pretrained
    model = models.load(load_model, options.model, dtype=options.dtype)
    model.set_attn_implementation("kvx")

    calibration = Calibration() if options.scales else None
    # A recall window is one token shorter than a window of the text.
    tokens_to_feed = options.windows * (2 * options.tokens - 1)
    progress = tqdm(desc="Measuring", total=tokens_to_feed, unit=" tokens", mininterval=1)
    with progress, as_user_errors(ValueError):
        scorer = Scorer(model, contenders, options.steps, progress)
        for seed, window in enumerate(windows):
            scorer.score(window, 0, [x.text for x in contenders], calibration)
            with_repeat, repeat_start = recall_window(window, vocabulary, seed)
            scorer.score(with_repeat, repeat_start, [x.recall for x in contenders])
    scales = calibration.cache_options() if calibration else {}
    return [contender.result() for contender in contenders], scales
