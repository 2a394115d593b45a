"""A process of its own for ExecuTorch. Importing it changes torch, and its kernels may abort."""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from support.executorch_build import PACKAGES, install


def load_executorch(threads):
    """Makes ExecuTorch importable in this process, and registers its stock attention kernels."""
    install()
    sys.path.append(str(PACKAGES))
    bindings = importlib.import_module("executorch.extension.pybindings.portable_lib")
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    bindings._unsafe_reset_threadpool(threads)


def _call(name, arguments, options):
    module, function = name.split(".")
    return getattr(importlib.import_module(f"support.{module}"), function)(*arguments, **options)


class Process(ProcessPoolExecutor):
    def __init__(self, threads):
        context = multiprocessing.get_context("spawn")
        super().__init__(1, context, load_executorch, (threads,))

    def call(self, name, *arguments, **options):
        """Calls MODULE.FUNCTION of this package there."""
        return self.submit(_call, name, arguments, options).result()
