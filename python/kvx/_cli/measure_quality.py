"""kvx quality: running the model with each setting beside an exact cache."""

from __future__ import annotations

import argparse
import itertools
import math
import sys
from typing import Any

from ..transformers import Cache  # first, as it explains a missing extra

# isort: split
import numpy as np
import torch
import transformers

from .. import _core
from . import answering, arguments
from .arguments import Setting
from .errors import UserError
from .quality import DEFAULT_FORMATS, Result

CHUNK = 256  # tokens whose logits exist at once
LEAST_TOKENS = 64
GREATEST_CODES = {"int8": 127, "fp8": 448}


class Tally:
    """Sums over the scored tokens."""

    def __init__(self) -> None:
        self.count, self.kl, self.agreed, self.loss, self.reference_loss = 0, 0.0, 0, 0.0, 0.0

    def add(self, own: torch.Tensor, reference: torch.Tensor, targets: torch.Tensor) -> None:
        """Of log-probabilities."""
        self.count += len(targets)
        terms = torch.where(reference > -math.inf, reference.exp() * (reference - own), 0)
        self.kl += float(terms.sum(1).double().sum())
        self.agreed += int((own.argmax(1) == reference.argmax(1)).sum())
        self.loss -= float(own.gather(1, targets[:, None]).sum())
        self.reference_loss -= float(reference.gather(1, targets[:, None]).sum())


class Contender:
    def __init__(self, setting: Setting, options: argparse.Namespace) -> None:
        self.name = setting.name
        self.options = {"exact_tokens": options.exact_tokens, "block_size": options.block_size}
        self.options |= setting.options
        self.decodes = "sparse" in setting.options  # a prefill would be dense
        self.text, self.recall = Tally(), Tally()
        self.bytes_per_token = 0.0

    def result(self) -> Result:
        text, recall = self.text, self.recall
        losses = (math.exp(min(x / text.count, 700)) for x in (text.loss, text.reference_loss))
        return Result(
            self.name,
            self.bytes_per_token,
            max(text.kl / text.count, 0),
            text.agreed / text.count,
            next(losses),
            next(losses),
            max(recall.kl / recall.count, 0),
            recall.agreed / recall.count,
            text.count,
        )


class Run:
    def __init__(
        self, model: Any, contenders: list[Contender], options: argparse.Namespace
    ) -> None:
        self.model, self.contenders, self.steps = model, contenders, options.steps
        self.greatest: list[Any] = []  # magnitudes: for each layer, [K and V, heads]
        self._done, self._total = 0, options.windows * (2 * options.tokens - 1)

    def _log_probabilities(self, tokens: torch.Tensor, cache: Cache, step: int) -> torch.Tensor:
        logits = [
            self.model(part[None], cache=cache).logits[0] for part in torch.split(tokens, step)
        ]
        return torch.cat(logits).float().log_softmax(1)

    def _show_progress(self, tokens: int) -> None:
        before, self._done = self._done, self._done + tokens
        if sys.stderr.isatty() or 10 * before // self._total < 10 * self._done // self._total:
            end = "\r" if sys.stderr.isatty() else "\n"
            print(
                f"Measuring: {self._done / self._total:.0%}", end=end, file=sys.stderr, flush=True
            )

    def window(self, tokens: torch.Tensor, scored_from: int, tally: str) -> None:
        """Feeds all tokens but the last, and scores the predictions made from `scored_from` on."""
        length = len(tokens) - 1
        decoded_from = max(scored_from, length - self.steps)
        exact = Cache(self.model.config)
        caches = [Cache(self.model.config, **own.options) for own in self.contenders]
        edges = sorted({*range(0, length, CHUNK), scored_from, decoded_from, length})
        for start, stop in itertools.pairwise(edges):
            fed, targets = tokens[start:stop], tokens[start + 1 : stop + 1]
            scored = [
                start >= (decoded_from if x.decodes else scored_from) for x in self.contenders
            ]
            if any(scored):
                reference = self._log_probabilities(fed, exact, CHUNK)
            else:
                self.model.base_model(fed[None], cache=exact)
            if tally == "text":
                self._calibrate(exact, start, stop)
            for own, cache, is_scored in zip(self.contenders, caches, scored, strict=True):
                if is_scored:
                    found = self._log_probabilities(fed, cache, 1 if own.decodes else CHUNK)
                    getattr(own, tally).add(found, reference, targets)
                else:
                    self.model.base_model(fed[None], cache=cache)
            self._show_progress(stop - start)

    def _calibrate(self, exact: Cache, start: int, stop: int) -> None:
        sequence = exact._store.rows.sequences[0]
        for layer in range(len(exact._store.geometry)):
            found = np.array(
                [abs(np.asarray(x)).max((0, 2)) for x in sequence.read(layer, start, stop)]
            )
            if layer == len(self.greatest):
                self.greatest.append(found)
            self.greatest[layer] = np.maximum(self.greatest[layer], found)

    def scales(self) -> dict[str, Any]:
        def side(index: int, code: int) -> list[list[float]]:
            return [
                [float(f"{max(x, 1e-6) / code:.4g}") for x in own[index]] for own in self.greatest
            ]

        return {
            format: {"format": format, "key_scale": side(0, code), "value_scale": side(1, code)}
            for format, code in GREATEST_CODES.items()
        }


def recall_window(window: torch.Tensor, choices: Any, seed: int) -> tuple[torch.Tensor, int]:
    """Random tokens in the text, repeated at its end: at 1,024 tokens, 256 of them, 641 later.

    Returns it, and the first position whose next token could be recalled.
    """
    length = len(window) - 1
    count, first = min(256, length // 4), min(127, length // 8)
    random = torch.from_numpy(np.random.default_rng(seed).choice(choices, count))
    tokens = window[:length].clone()
    tokens[first : first + count] = tokens[-count:] = random
    return tokens, length - count


def _window_length(options: argparse.Namespace, context: int | None) -> int:
    rules = [setting.options["sparse"] for setting in options.sparse]
    budgets = [rule.pick_tokens + rule.init_tokens + rule.local_tokens for rule in rules]
    tokens: int = options.tokens or min(max([1024, *(4 * x for x in budgets)]), context or 2**31)
    if not LEAST_TOKENS <= tokens <= (context or tokens):
        most = f" to {context:,}, the context of {options.model}" if context else " on"
        raise UserError(f"--tokens is {tokens:,} but must be from {LEAST_TOKENS}{most}.")
    if any(budget >= tokens for budget in budgets):
        raise UserError(
            f"a budget of {max(budgets):,} covers all {tokens:,} tokens. Raise --tokens."
        )
    return tokens


def _contenders(config: Any, options: argparse.Namespace) -> list[Contender]:
    defaults = [] if options.formats or options.sparse else map(arguments.formats, DEFAULT_FORMATS)
    contenders = []
    for setting in *(options.formats or defaults), *options.sparse:
        contender = Contender(setting, options)
        try:
            cache = Cache(config, **{"format": options.dtype, **contender.options})
            # While decoding: without a long chunk's exact copy, or what windows will free.
            total = _core.steady_bytes(cache._store.cache._native, options.tokens)
            contender.bytes_per_token = total / options.tokens
            contenders.append(contender)
        except ValueError as error:
            if options.formats or options.sparse or "needs a multiple" not in str(error):
                raise UserError(str(error)) from None
    return contenders


@torch.inference_mode()
def measure(text: str, options: argparse.Namespace) -> tuple[list[Result], dict[str, Any]]:
    transformers.utils.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    config = answering.load(transformers.AutoConfig.from_pretrained, options.model)
    context = answering.causal_context(config, options.model)
    options.tokens = length = _window_length(options, context)
    contenders = _contenders(config, options)

    tokenizer = answering.load(transformers.AutoTokenizer.from_pretrained, options.model)
    needed = options.windows * length + 1
    words = tokenizer.encode(
        text[: 32 * needed], add_special_tokens=False, split_special_tokens=True
    )
    if len(words) < needed:
        raise UserError(
            f"{options.text} has {len(words):,} tokens, but {options.windows} windows of "
            f"{length:,} need {needed:,}. Give more text, or lower --windows or --tokens."
        )
    start = [x for x in tokenizer.encode("a")[:1] if x == tokenizer.bos_token_id]
    choices = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.all_special_ids)
    auto = transformers.AutoModelForCausalLM
    model = answering.load(auto.from_pretrained, options.model, dtype=options.dtype)
    model.set_attn_implementation("kvx")

    run = Run(model, contenders, options)
    with answering.refusals():
        for index in range(options.windows):
            window = torch.tensor([*start, *words[index * length :]][: length + 1])
            run.window(window, 0, "text")
            run.window(*recall_window(window, choices, index), "recall")
    if sys.stderr.isatty():
        print("\033[K", end="", file=sys.stderr)
    return [own.result() for own in contenders], run.scales()
