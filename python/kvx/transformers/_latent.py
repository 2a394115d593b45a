"""Latent attention (DeepSeek-V3 and its kin), straight from the stored latents.

Such a model expands all its latents to keys and values in every step. Both are linear in the
latents, so the same matrices can instead be applied to the queries and to the results. For that,
kvx wraps the model's `expand_kv`. Calls without kvx's placeholders pass through untouched.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import _core
from .._adapter.view import KEYS, VALUES, LayerView
from .._frameworks import converter
from ._implementation import module_classes
from ._models import model_classes
from ._placeholder import Placeholder, make_placeholder
from ._view import TorchView

Expand = Callable[..., tuple[torch.Tensor, torch.Tensor]]

# The scores of the rotated parts are made for so many pairs of a query and a token at a time.
_MOST_SCORES = 1 << 24

_prepared_configs: set[type] = set()
_has_usual_expansion: dict[type, bool] = {}


def prepare_latent_attention(config: Any) -> bool:
    """Wrap `expand_kv` for a decoder with latent attention, and say whether it is one."""
    if not any(getattr(layer, "kv_lora_rank", None) for layer in config.per_layer_config):
        return False
    if type(config) not in _prepared_configs:
        for model_class in model_classes(config):
            for module_class in module_classes(model_class):
                _wrap(module_class)
            _prepared_configs.add(type(config))
    return True


def _wrap(module_class: Any) -> None:
    original = vars(module_class).get("expand_kv")
    if original is None or hasattr(original, "kvx_original"):
        return

    @functools.wraps(original)
    def expand_kv(module: Any, *arguments: Any, **named: Any) -> Any:
        view = None if named else _view_of(*arguments)
        if view is None or not _can_fuse(module, original, view):
            return original(module, *arguments, **named)
        if (first_chunk := view.take_first_chunk()) is not None:
            return tuple(view.without_backward(x) for x in original(module, *first_chunk))
        return _ExpandedView(view, module, original).placeholders()

    expand_kv.kvx_original = original  # type: ignore[attr-defined]
    module_class.expand_kv = expand_kv


def _view_of(*arguments: Any) -> TorchView | None:
    if len(arguments) != 2 or not all(isinstance(x, Placeholder) for x in arguments):
        return None
    latents, rotated = arguments
    is_pair = (latents.side, rotated.side) == (KEYS, VALUES)
    view: TorchView = latents.layer_view
    return view if is_pair and rotated.layer_view is view and len(latents.sizes) == 4 else None


def _can_fuse(module: Any, expand: Expand, view: TorchView) -> bool:
    batch = view.batch
    if not batch.model_cache.fuses_latents or view.layer in batch.other_devices:
        return False
    # An adapter, a quantized weight or a hook would be left out.
    projection = getattr(module, "kv_b_proj", None)
    if type(projection) is not torch.nn.Linear or projection.bias is not None:
        return False
    weight = projection.weight
    has_hooks = projection._forward_hooks or projection._forward_pre_hooks
    if has_hooks or type(weight) is not torch.nn.Parameter or weight.device != view.device:
        return False
    if weight.dtype != batch.dtype or weight.shape[1] != view.spec.head_dim:
        return False
    if type(module) not in _has_usual_expansion:
        _has_usual_expansion[type(module)] = _expands_as_assumed(module, expand, view)
    return _has_usual_expansion[type(module)]


def _matrices(module: Any) -> tuple[torch.Tensor, ...]:
    """What gives the keys' plain part, and the values: [heads, dim, latent dim] each."""
    sizes = module.qk_nope_head_dim, module.v_head_dim
    weight = module.kv_b_proj.weight.detach()
    parts: tuple[torch.Tensor, ...] = weight.view(-1, sum(sizes), weight.shape[1]).split(sizes, 1)
    return parts


@torch.no_grad()
def _expands_as_assumed(module: Any, expand: Expand, view: TorchView) -> bool:
    """Latents with a single 1 pick columns of the matrices, with no rounding."""
    like: dict[str, Any] = {"dtype": view.batch.dtype, "device": view.device}
    latents, rotated = (
        torch.eye(2, dim, **like)[None, None] for dim in (view.spec.head_dim, view.spec.value_dim)
    )
    try:
        plain, values = (matrix[None, :, :, :2].transpose(2, 3) for matrix in _matrices(module))
        keys = torch.cat([plain, rotated.expand(1, plain.shape[1], -1, -1)], 3)
        return all(map(torch.equal, expand(module, latents, rotated), (keys, values)))
    except (AttributeError, RuntimeError):
        return False


class _ExpandedView(TorchView):
    """The keys and values that a view's latents stand for."""

    __slots__ = ("_expand", "_latents", "_module")

    def __init__(self, latents: TorchView, module: Any, expand: Expand) -> None:
        super().__init__(latents.batch, latents.layer)
        for name in LayerView.__slots__:
            setattr(self, name, getattr(latents, name))
        self._latents = latents
        self._module = module
        self._expand = expand
        heads, plain_dim, _ = _matrices(module)[KEYS].shape
        self.spec = latents.spec._replace(
            kv_heads=heads, head_dim=plain_dim + latents.spec.value_dim, value_dim=module.v_head_dim
        )

    def placeholders(self) -> tuple[Placeholder, Placeholder]:
        key_shape, value_shape = self.shapes()
        return make_placeholder(self, KEYS, key_shape), make_placeholder(self, VALUES, value_shape)

    def dense(self, reason: str) -> list[torch.Tensor]:
        if self._dense is None:
            self._dense = list(self._expand(self._module, *self._latents.dense(reason)))
        return self._dense

    def attend(
        self,
        q: torch.Tensor,
        mask: torch.Tensor | None,
        causal: bool,
        scale: float | None,
        softcap: float | None = None,
        sink_logits: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        batch = self.batch
        is_current = self.edit_count == batch.edit_count and self.is_latest(batch)
        if not is_current or softcap is not None or sink_logits is not None:
            return None
        rows, heads, queries, dim = q.shape
        tokens = self.past + self.new
        if causal:
            if mask is not None:
                return None
            mask = torch.ones(queries, tokens, dtype=torch.bool, device=q.device).tril()
        if mask is not None:
            mask = mask.expand(rows, heads, queries, tokens)

        to_keys, to_values = _matrices(self._module)
        plain, rotated = torch.tensor_split(q.detach(), [to_keys.shape[1]], 3)
        # With the heads as the batch, neither product copies a matrix.
        absorbed = torch.bmm(plain.transpose(0, 1).flatten(1, 2), to_keys)
        absorbed = absorbed.view(heads, rows, queries, -1).permute(1, 2, 0, 3)
        scale = dim**-0.5 if scale is None else scale
        weighed = [
            self._weigh_latents(row, absorbed[row], rotated[row], mask, scale)
            for row in range(rows)
        ]
        out = torch.bmm(torch.cat(weighed).transpose(0, 1), to_values.transpose(1, 2))
        out = out.transpose(0, 1).reshape(rows, queries, heads, -1)
        return self._latents.without_backward(out, q)

    def _weigh_latents(
        self,
        row: int,
        absorbed: torch.Tensor,
        rotated: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
    ) -> torch.Tensor:
        """`absorbed` and the result are [queries, heads, dim], and `rotated` has heads first."""
        to_torch = converter(absorbed)
        stored = to_torch(self.read_rotated_parts(self.batch, row))[:, 0]
        alone = self.batch.model_cache.cache.batch([self.batch.sequences[row]])
        step = max(_MOST_SCORES // (len(rotated) * len(stored)), 1)
        results = []
        for start in range(0, len(absorbed), step):
            part = slice(start, start + step)
            terms = (rotated[:, part].float() * scale) @ stored.T
            if mask is not None:
                own = mask[row, :, part, -len(stored) :]
                terms = (
                    terms.masked_fill_(~own, -torch.inf) if own.dtype == torch.bool else terms + own
                )
            out = _core.attend_to_latents(
                alone._native, self.layer, absorbed[None, part], terms[None], scale
            )
            results.append(to_torch(out)[0])
        return torch.cat(results)
