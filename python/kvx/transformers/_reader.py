"""Reads from a transformers model all that its keys and values depend on."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from .._adapter.maker import SAMPLE_SIZE
from .._adapter.reader import ModelReader
from .._adapter.rope import Settings, rescaling_length
from .._adapter.settings import changed_settings

# Subclasses, such as those for quantized weights, may have no storage of their own to read.
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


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
    merged = attributes.get("merged_adapters")
    return repr(
        [module.active_adapters, module.disable_adapters, merged, attributes.get("scaling")]
    )


def _resident_modules(model: Any) -> list[Any]:
    """All modules but the offloaded ones, whose weights come and go in each forward pass."""
    modules = [model]
    for module in modules:
        for child in module._modules.values():
            if child is not None and not getattr(vars(child).get("_hf_hook"), "offload", False):
                modules.append(child)
    return modules


def _own_weights(module: Any) -> list[Any]:
    weights = list(module._parameters.values())
    for name, buffer in module._buffers.items():
        if name not in module._non_persistent_buffers_set:
            weights.append(buffer)
    return weights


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
    if not isinstance(active, list):  # A model that is no PeftModel does not say.
        return configs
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
        state: list[Hashable] = []
        for module in _resident_modules(model):
            for weight in _own_weights(module):
                state.append(id(weight))
                if type(weight) in _PLAIN_TENSORS and weight.layout == torch.strided:
                    state.append(weight.data_ptr())
                    # A tensor that was made under torch.inference_mode has no version.
                    state.append(0 if weight.is_inference() else weight._version)
            if _is_switchable(module):
                state.append(_switches(module))
        return tuple(state)

    def sample(self, model: Any) -> bytes:
        # The samples are joined where they are, so that a GPU is waited for only once.
        groups = defaultdict(list)
        for module in _resident_modules(model):
            for weight in filter(_can_be_sampled, _own_weights(module)):
                groups[weight.device, weight.dtype].append(_sample_of(weight))
        joined = [torch.cat(samples).view(torch.uint8).cpu() for samples in groups.values()]
        return b"".join(samples.numpy().tobytes() for samples in joined)

    def contains(self, model: Any, part: Any) -> bool:
        return any(module is part for module in model.modules())

    def call_condition(self, model: Any) -> str | None:
        if model.training and self._has_dropout(model):
            return "the model is in training mode, in which dropout makes its keys random"
        if not hasattr(model, "peft_config"):
            return None
        # PEFT hands `adapter_names` to each of its layers through a hook that lasts for the call.
        layer = next((x for x in model.modules() if _is_switchable(x)), None)
        for hook in () if layer is None else layer._forward_pre_hooks.values():
            chosen = getattr(hook, "keywords", {})
            if "adapter_names" in chosen:
                names = sorted(set(chosen["adapter_names"]))
                return f"the call chooses its own adapters, {names}"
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
