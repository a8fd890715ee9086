"""Puts the stand-ins in the place of their kernels, also of those that are already compiled."""

import contextlib
import sys

import pytest

from merlin.loader.kernels.compiler import _Kernel, is_ready


@contextlib.contextmanager
def standing_in(is_compiling):
    """Each call of a kernel asks `is_compiling()` anew."""

    def either(kernel):
        return lambda *arguments: (kernel.stand_in if is_compiling() else kernel)(*arguments)

    modules = [module for name, module in sys.modules.items() if name.startswith("merlin.loader")]
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name, value in list(vars(module).items()):
                if type(value) is _Kernel and value.stand_in:
                    patch.setattr(module, name, either(value))
                elif value is is_ready:
                    patch.setattr(module, name, lambda *_: not is_compiling())
        yield
