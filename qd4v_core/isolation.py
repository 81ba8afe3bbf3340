"""Keeps loading a model from changing the state that it shares with the program's other threads.

Saving all that state and restoring it afterwards would also undo what those did meanwhile.
"""

import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

# What torch, threadpoolctl, scikit-learn, Detectron2 and OpenCV set when they are imported.
_SET_BY_IMPORTS = (
    "TORCHINDUCTOR_CACHE_DIR",
    "KMP_DUPLICATE_LIB_OK",
    "KMP_INIT_AT_FORK",
    "OPENCV_OPENCL_RUNTIME",
    "LD_LIBRARY_PATH",
    "QT_QPA_PLATFORM_PLUGIN_PATH",
    "QT_QPA_FONTDIR",
)


@contextmanager
def quiet_imports() -> Iterator[None]:
    """Undoes what importing the frameworks does to variables, warning filters and `random`."""
    before = {name: os.environ.get(name) for name in _SET_BY_IMPORTS}
    try:
        with warnings.catch_warnings(), _without_the_draw_of_rich():
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _without_the_draw_of_rich() -> Iterator[None]:
    """mmengine imports rich, which draws one number. That is taken back only if it was the only
    draw, since another thread would otherwise get its numbers twice.
    """
    before, imported = random.getstate(), "rich.style" in sys.modules
    yield
    alone = random.Random()
    alone.setstate(before)
    alone.getrandbits(24)
    if not imported and "rich.style" in sys.modules and random.getstate() == alone.getstate():
        random.setstate(before)


def own_random_numbers() -> AbstractContextManager[Any]:
    """Inside, this thread's new layers take their initial weights from a generator of their own."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    generator = torch.Generator()

    def takes_a_generator(overload: Any) -> bool:
        return any(argument.name == "generator" for argument in overload._schema.arguments)

    class OwnGenerator(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
                # `randn` and its like take a generator only in another of their overloads.
                operator = func.overloadpacket
                if any(takes_a_generator(getattr(operator, x)) for x in operator.overloads()):
                    return operator(*args, **{**kwargs, "generator": generator})
            return func(*args, **kwargs)

    return OwnGenerator()
