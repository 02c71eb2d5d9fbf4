"""A table of ops by their names in TensorFlow."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from keras_rl_parallel.learner.native.tensors import Tensor

Attributes = Mapping[str, Any]
Op = Callable[..., Tensor | Sequence[Tensor]]
_Function = TypeVar("_Function", bound=Op)


class OpTable(dict[str, Op]):
    def add(self, *names: str) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            self.update(dict.fromkeys(names, function))
            return function

        return register
