"""Sees or changes what a model's layers are called with, without changing the model for good."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# From a layer's call and its input to its output.
Wrapper = Callable[[Callable[[Any], Any], Any], Any]


class _InterceptedCall:
    """It has a wrapper for each thread, as replicas are traced in threads that take turns."""

    def __init__(self, layer: Any) -> None:
        self.wrappers: dict[int, Wrapper] = {}
        self.replaced = vars(layer).get("call")
        self._call = layer.call

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        wrapper = self.wrappers.get(threading.get_ident())
        if wrapper is None or not arguments:
            return self._call(*arguments, **options)
        return wrapper(lambda x: self._call(x, *arguments[1:], **options), arguments[0])


@contextlib.contextmanager
def intercepted(wrappers: Mapping[Any, Wrapper]) -> Iterator[None]:
    """Meanwhile, in this thread, each layer gives `wrapper(call, x)` in place of `call(x)`."""
    thread = threading.get_ident()
    for layer, wrapper in wrappers.items():
        if not isinstance(layer.call, _InterceptedCall):
            vars(layer)["call"] = _InterceptedCall(layer)
        layer.call.wrappers[thread] = wrapper
    try:
        yield
    finally:
        for layer in wrappers:
            del layer.call.wrappers[thread]
            if not layer.call.wrappers and (replaced := vars(layer).pop("call").replaced):
                vars(layer)["call"] = replaced
