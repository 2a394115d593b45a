"""A model whose last layer computes on another device, for which a stand-in serves here."""

import copy

import pytest
import torch
from kvx.transformers import Cache
from support.tiny_models import prompt, tiny
from torch.utils._pytree import tree_leaves, tree_map_only

FAR = torch.device("meta")


class FarTensor(torch.Tensor):
    """It names another device than the CPU's, and like a GPU's tensor it mixes with no other."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        options = {"strides": inner.stride(), "dtype": inner.dtype, "device": FAR}
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), named=None):
        for x in tree_leaves((arguments, named)):
            assert type(x) is not torch.Tensor or x.ndim == 0, f"{function} mixes two devices"
        arguments, named = tree_map_only(cls, lambda x: x.inner, (arguments, named or {}))
        if named.pop("device", FAR) != FAR:
            return function(*arguments, **named)
        return tree_map_only(torch.Tensor, cls, function(*arguments, **named))


@pytest.fixture(autouse=True)
def _keep_moved_data(monkeypatch):
    """Makes a move to that device give such a tensor, where torch would drop the data."""
    stock = torch.Tensor.to

    def to(x, *arguments, **named):
        is_move = type(x) is torch.Tensor and arguments == (FAR,)
        return FarTensor(x) if is_move else stock(x, *arguments, **named)

    monkeypatch.setattr(torch.Tensor, "to", to)


def move_last_layer(model):
    """accelerate's hooks do the same for a device_map."""
    layer = model.model.layers[-1]
    for module in layer.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            del module._parameters[name]
            setattr(module, name, FarTensor(weight.detach()))
    layer.register_forward_pre_hook(
        lambda _, *given: tree_map_only(torch.Tensor, FarTensor, given), with_kwargs=True
    )
    layer.register_forward_hook(lambda _, __, out: out.inner)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
def test_the_stock_tokens(padded, beams):
    model = copy.deepcopy(tiny("llama"))
    inputs = prompt(padded) | {"max_new_tokens": 4, "num_beams": beams, "do_sample": False}
    expected = model.generate(**inputs)
    move_last_layer(model)
    cache = Cache(model.config)
    assert torch.equal(model.generate(**inputs, cache=cache), expected)
    assert cache._batch.dense_fallbacks == 0
    assert (cache.layers[0].keys.device.type, cache.layers[-1].keys.device) == ("cpu", FAR)
