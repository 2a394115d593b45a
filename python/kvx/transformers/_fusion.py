"""Joins a layer's update and its attention into one operator, while torch.compile traces them.

`update` cannot know that attention will follow in the same graph, so it always adds its operator.
The attention then takes that one over if it finds it. This halves a decoding step's calls of kvx.
"""

from __future__ import annotations

from typing import Any

import torch

# These are the places of the operators' arguments. Both start with the order, the handle and the
# layer, and end with the keys and the values.
_TARGET = slice(1, 3)
_TOKENS = slice(-2, None)


def _latest_calls(context: Any, count: int) -> list[Any]:
    """The graph's last calls of kvx, the latest first."""
    calls = []
    for node in reversed(context.graph().nodes):
        if getattr(node.target, "namespace", None) == "kvx":
            calls.append(node)
        if len(calls) == count:
            break
    return calls


def _versions(update: Any) -> list[int] | None:
    """They change with any write to the keys or the values. Inference tensors have none."""
    tensors = [node.meta["example_value"] for node in update.args[_TOKENS]]
    return None if any(x.is_inference() for x in tensors) else [x._version for x in tensors]


def note_update(context: Any) -> None:
    """For `comptime`, just after an update."""
    for update in _latest_calls(context, 1):
        if update.target is torch.ops.kvx.model_update.default:
            update.meta["kvx_versions"] = _versions(update)


def join_with_update(context: Any) -> None:
    """For `comptime`, just after a step that has no tokens to store."""
    calls = _latest_calls(context, 2)
    if len(calls) < 2 or calls[0].target is not torch.ops.kvx.model_step.default:
        return
    step, update = calls
    versions = update.meta.get("kvx_versions")
    if versions and versions == _versions(update) and update.args[_TARGET] == step.args[_TARGET]:
        step.args = (*step.args[: _TOKENS.start], *update.args[_TOKENS])
        context.graph().erase_node(update)
