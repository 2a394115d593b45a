"""What the tests of torch.compile and torch.export share."""

import pytest
import torch
from torch._dynamo.utils import counters


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def count_graphs():
    return counters["stats"]["unique_graphs"]


def compiled(function, backend="aot_eager"):
    """Inductor takes seconds for each graph, so most tests stop before it."""
    return torch.compile(function, fullgraph=True, backend=backend)


class Function(torch.nn.Module):
    """A function as torch.export takes it, with the model whose weights it uses."""

    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *arguments):
        return self.function(*arguments)
