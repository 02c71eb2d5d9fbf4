"""Compiles functions into this process, each only once. They stay until it ends."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir

from keras_rl_parallel.learner.native.codegen.loop_plan import LoopPlan
from keras_rl_parallel.learner.native.codegen.loops import emit_loop
from keras_rl_parallel.learner.native.codegen.target import Target

# A loop's plan, or a function that emits code into a module, under a name, for a target.
Source = LoopPlan | Callable[[Any, str, Target], None]

_lock = threading.Lock()
_addresses: dict[tuple[Target, Source], int] = {}


def addresses_of(sources: Sequence[Source], target: Target) -> list[int]:
    with _lock:
        new = [each for each in dict.fromkeys(sources) if (target, each) not in _addresses]
        if new:
            names = {f"krp_{len(_addresses) + place}": each for place, each in enumerate(new)}
            engine = _engine(target)
            engine.add_module(module_of(names, target))
            engine.finalize_object()
            for name, source in names.items():
                _addresses[target, source] = engine.get_function_address(name)
        return [_addresses[target, source] for source in sources]


def module_of(sources: dict[str, Source], target: Target) -> Any:
    module = ir.Module()
    module.triple = target.triple
    for name, source in sources.items():
        if isinstance(source, LoopPlan):
            emit_loop(source, module, name, target)
        else:
            source(module, name, target)
    parsed = binding.parse_assembly(str(module))
    parsed.verify()
    return parsed


def check_allowed() -> None:
    """Raise `OSError` if the system forbids code that is made at run time, as SELinux can."""
    binding.check_jit_execution()


def machine_of(target: Target) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, jit=True)


@functools.cache
def _engine(target: Target) -> Any:
    return binding.create_mcjit_compiler(module_of({}, target), machine_of(target))
