"""Lists what programs may rely on, a fact a line. Run it to add what is new to released/api.txt."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import keras_rl_parallel as krp
from keras_rl_parallel import compat
from keras_rl_parallel.cli.main import new_parser

FILE = Path(__file__).parents[1] / "released/api.txt"
# Inherited from internal classes, and in no page of the manual.
INTERNAL = {"names", "as_dict", "at_places", "at_rows", "expect", "state_for_actor"}
INTERNAL |= {"algorithm_type", "suits_sweeps"}


def facts():
    modules = [krp, krp.callbacks]
    for found in pkgutil.walk_packages(compat.__path__, f"{compat.__name__}."):
        is_hidden = "._" in found.name
        modules += [] if is_hidden else [importlib.import_module(found.name)]
    for module in modules:
        own = [n for n, x in vars(module).items() if getattr(x, "__module__", 0) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            path = f"{module.__name__.replace(krp.__name__, 'krp')}.{name}"
            yield from _described(path, getattr(module, name))
    yield from (f"krp.extend.{name}" for name in krp.extend.__all__)
    (commands,) = (a for a in new_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        places = [action.dest for action in parser._actions if not action.option_strings]
        yield f"$ krp {name} {' '.join(places).upper()}"
        yield from (f"$ krp {name} {flag}" for flag in parser._option_string_actions)


def _described(path, thing):
    if not inspect.isclass(thing):
        yield path + (_signature(thing) if inspect.isfunction(thing) else "")
        return
    is_made = inspect.isfunction(thing.__init__) and thing is not krp.SweepResult
    is_record = dataclasses.is_dataclass(thing)
    yield path + (_signature(thing.__init__) if is_made and not is_record else "")
    yield from (
        f"{path}.{field.name}" for field in (dataclasses.fields(thing) if is_record else ())
    )
    owners = [base for base in thing.__mro__ if base.__module__.startswith(krp.__name__)]
    for name in sorted(
        {name for owner in owners for name in vars(owner) if name[0] != "_"} - INTERNAL
    ):
        member = getattr(thing, name)
        yield f"{path}.{name}" + (_signature(member) if inspect.isfunction(member) else "")


def _signature(function):
    """Arguments that only go by name are facts of their own, so that more may be added."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    texts = {str(p.replace(annotation=p.empty, default=_plain(p.default))): p for p in parameters}
    by_place = [text for text, p in texts.items() if p.kind is not p.KEYWORD_ONLY]
    return f"({', '.join(by_place)})" + "".join(f"\t{t}" for t in texts if t not in by_place)


def _plain(default):
    return ... if " at 0x" in repr(default) else default


def lines():
    found = set()
    for fact in facts():
        call, *keywords = fact.split("\t")
        found |= {call, *(f"{call.partition('(')[0]}(*, {keyword})" for keyword in keywords)}
    return found


if __name__ == "__main__":
    FILE.write_text("".join(f"{x}\n" for x in sorted(lines() | {*FILE.read_text().splitlines()})))
