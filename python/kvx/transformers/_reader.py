"""Reads from a transformers model all that its keys and values depend on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from .._adapter.maker import SAMPLE_SIZE
from .._adapter.reader import DROPOUT_CONDITION, ModelReader
from .._adapter.rope import Settings, rescaling_length
from .._adapter.settings import changed_settings

# Subclasses, such as those for quantized weights, may have no storage of their own to read.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# A PEFT layer keeps each kind of weight in one of these, by the names of its adapters.
_DICTS = (torch.nn.ModuleDict, torch.nn.ParameterDict)


def _parameters(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    # GPT-2's Conv1D holds the transpose of what mlx-lm's Linear does.
    modules = model.named_modules()
    transposed = {f"{name}.weight" for name, module in modules if type(module) is Conv1D}
    for name, weight in model.state_dict().items():
        if not isinstance(weight, torch.Tensor):
            continue
        if weight.is_meta:
            raise ValueError(f"model_id: {name} is offloaded, and cannot be read. Pass model_id=.")
        if name in transposed:
            weight = weight.T.contiguous()
        yield name, weight.cpu()


def _altered_rope_frequencies(model: Any, settings: Settings) -> Iterator[tuple[str, torch.Tensor]]:
    """The frequencies that were rounded or changed in place. No config shows either."""
    # A model that rescales its RoPE overwrites inv_freq as it runs, which must not change its id.
    rescales = rescaling_length(settings) < math.inf
    buffers = dict(model.named_buffers())
    for name, original in buffers.items():
        if not name.endswith("original_inv_freq"):
            continue
        in_use = original
        if not rescales:
            in_use = buffers.get(name.replace("original_inv_freq", "inv_freq"), original)
        if in_use.dtype != torch.float32 or not torch.equal(in_use, original):
            yield name, in_use.cpu()


def _is_peft_layer(module: Any) -> bool:
    return hasattr(module, "adapter_layer_names") and hasattr(module, "merged_adapters")


def _is_switchable(module: Any) -> bool:
    """Whether PEFT can turn the module's adapters on and off."""
    return "_active_adapter" in vars(module) and hasattr(module, "disable_adapters")


def _switches(module: Any) -> str:
    attributes = vars(module)
    active = module.active_adapters
    scaling = attributes.get("scaling")
    if isinstance(scaling, dict):
        scaling = [scaling.get(name) for name in active]
    return repr([active, module.disable_adapters, attributes.get("merged_adapters"), scaling])


def _first_switchable(model: Any) -> Any:
    """PEFT switches all its layers together, so one stands for all. It is None without PEFT."""
    if not hasattr(model, "peft_config"):
        return None
    return next(filter(_is_switchable, model.modules()), None)


def _parts_in_use(model: Any) -> tuple[list[Any], list[Any]]:
    """The weights, and the modules that PEFT can switch.

    Adapters that are not active are left out. So are offloaded modules, whose weights come and go
    in each forward pass.
    """
    weights = []
    switchable = []
    # Each module comes with the names of its children that count, or None for all of them.
    pending: list[tuple[Any, list[str] | None]] = [(model, None)]
    for module, names in pending:
        for name, weight in (*module._parameters.items(), *module._buffers.items()):
            is_saved = name not in module._non_persistent_buffers_set
            if is_saved and (names is None or name in names):
                weights.append(weight)
        active = None
        if _is_switchable(module):
            switchable.append(module)
            active = module.active_adapters
        for name, child in module._modules.items():
            is_absent = child is None or getattr(vars(child).get("_hf_hook"), "offload", False)
            if not is_absent and (names is None or name in names):
                is_by_adapter = active is not None and isinstance(child, _DICTS)
                pending.append((child, active if is_by_adapter else None))
    return weights, switchable


def _can_be_sampled(weight: Any) -> bool:
    if type(weight) not in _PLAIN_TENSORS or weight.is_meta or weight.layout != torch.strided:
        return False
    # An expanded tensor has fewer values in memory than in its shape.
    return weight.numel() > 0 and 0 not in weight.stride()


def _sample_of(weight: torch.Tensor) -> torch.Tensor:
    """A view of values from all over the weight's memory."""
    count = min(weight.numel(), SAMPLE_SIZE)
    step = max((weight.numel() - 1) // max(count - 1, 1), 1)
    return weight.detach().as_strided((count,), (step,))


def _active_peft_configs(model: Any) -> dict[str, Any]:
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict):
        return {}
    active = getattr(model, "active_adapters", None)
    if not isinstance(active, list):  # Only a PeftModel has that list. In others the layers do.
        layer = _first_switchable(model)
        active = list(configs) if layer is None else layer.active_adapters
    return {name: configs[name] for name in active if name in configs}


def _is_bidirectional(model: Any) -> bool:
    config = model.config.get_text_config(decoder=True)
    settings = config.to_dict()
    if False in (settings.get("is_causal"), getattr(model.config, "is_causal", None)):
        return True
    if settings.get("use_bidirectional_attention") in (True, "all"):
        return True
    if settings.get("is_decoder") is not False:
        return False
    # Some causal models have that setting too, and ignore it.
    flags = {vars(module).get("is_causal") for module in model.modules()} - {None}
    return flags == {False} or config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


class _TransformersReader(ModelReader):
    def config(self, model: Any) -> Any:
        return model.config

    def settings(self, model: Any) -> Settings:
        settings: Settings = model.config.get_text_config(decoder=True).to_dict()
        return settings

    def weights(self, model: Any, settings: Settings) -> Iterator[tuple[str, torch.Tensor]]:
        yield from _parameters(model)
        yield from _altered_rope_frequencies(model, settings)

    def lora_states(self, model: Any) -> list[Any]:
        return [
            [
                name,
                module.active_adapters,
                module.disable_adapters,
                module.merged_adapters,
                getattr(module, "scaling", 1),
            ]
            for name, module in model.named_modules()
            if _is_peft_layer(module)
        ]

    def module_settings(self, model: Any) -> list[Any]:
        configs = _active_peft_configs(model)
        described: list[Any] = [[name, changed_settings(configs[name])] for name in sorted(configs)]
        for name, module in model.named_modules():
            attributes = vars(module)
            if _is_switchable(module) and not _is_peft_layer(module):
                described.append([name, _switches(module)])
            if attributes.get("eos_token_id") is not None:
                described.append([name, attributes["eos_token_id"]])
            if hasattr(type(module), "create_position_ids_from_input_ids"):
                described.append([name, attributes.get("padding_idx")])
        return described

    def quick_state(self, model: Any) -> Hashable:
        weights, switchable = _parts_in_use(model)
        state: list[Hashable] = [_switches(module) for module in switchable]
        for weight in weights:
            state.append(id(weight))
            # A tensor that was made under torch.inference_mode has no version.
            if type(weight) in _PLAIN_TENSORS and not weight.is_inference():
                state.append(weight._version)
        return tuple(state)

    def adapter_states(self, model: Any) -> list[Any]:
        return [_switches(module) for module in _parts_in_use(model)[1]]

    def switch_state(self, model: Any) -> Hashable:
        layer = _first_switchable(model)
        return None if layer is None else _switches(layer)

    def sample(self, model: Any) -> Callable[[], bytes]:
        # The samples are joined where they are, so that a GPU is waited for only once.
        groups = defaultdict(list)
        for weight in filter(_can_be_sampled, _parts_in_use(model)[0]):
            groups[weight.device, weight.dtype].append(_sample_of(weight))
        joined = [torch.cat(samples).view(torch.uint8).cpu() for samples in groups.values()]
        return lambda: b"".join(samples.numpy().tobytes() for samples in joined)

    def contains(self, model: Any, part: Any) -> bool:
        return any(module is part for module in model.modules())

    def call_condition(self, model: Any) -> str | None:
        if model.training and self._has_dropout(model):
            return DROPOUT_CONDITION
        # PEFT hands `adapter_names` to each of its layers through a hook that lasts for the call.
        layer = _first_switchable(model)
        for hook in () if layer is None else layer._forward_pre_hooks.values():
            chosen = getattr(hook, "keywords", {})
            if "adapter_names" in chosen:
                return f"the call chooses its own adapters, {list(chosen['adapter_names'])}"
            if "scalings" in chosen:
                return "the call weighs its adapters by all of its tokens"
        return None

    def _has_dropout(self, model: Any) -> bool:
        if self.settings(model).get("attention_dropout"):
            return True
        return any(isinstance(x, torch.nn.Dropout) and x.training and x.p for x in model.modules())

    def why_not_shareable(self, model: Any) -> str | None:
        if _is_bidirectional(model):
            return "the model is not causal, so later tokens change the keys of earlier ones"
        for name, config in _active_peft_configs(model).items():
            if config.is_prompt_learning:
                return f"the adapter {name!r} adds virtual tokens, which have no ids"
            if getattr(config, "alora_invocation_tokens", None):
                return f"the adapter {name!r} is switched on by tokens, which may come later"
        return None


READER = _TransformersReader()
