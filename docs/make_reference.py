"""Writes reference.md from the docstrings, the settings' help and the command line's parser."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import Agent
from keras_rl_parallel.agents.envs import Envs
from keras_rl_parallel.agents.play import PlayOptions
from keras_rl_parallel.algorithms.config import CommonConfig
from keras_rl_parallel.cli import main as cli
from keras_rl_parallel.cli.flags import defaults_text
from keras_rl_parallel.sweeps.options import SweepOptions
from keras_rl_parallel.training.options import EvaluateOptions, FitOptions

FILE = Path(__file__).with_name("reference.md")
AGENTS = (krp.D3QN, krp.PPO, krp.DDPG, krp.TD3, krp.SAC)
INTRODUCTION = """# Reference

<!-- Made by make_reference.py. Change the docstrings, and run it. -->

The public names are those on this page, in `keras_rl_parallel` (as `krp`), `krp.callbacks` and
`krp.extend`, and the [drop-in classes](migration.md) in `keras_rl_parallel.compat`, with the
members that their originals have. Everything else is internal. The numbers behind each `"auto"` are
in [Exact rules](rules.md).

[Agents](#agents) · [Settings](#settings) · [Members of an agent](#members-of-an-agent) ·
[Functions](#functions) · [Results](#results) · [Callbacks](#callbacks) · [Errors](#errors) ·
[Command line](#command-line) · [Extending](#extending)"""
# The methods that an extension defines or calls. The others are for the package itself.
EXTENSION_METHODS = {
    "Algorithm": "default_network output_shapes new_update policy training_policy head "
    "outputs_are_values imitating default_settings new_buffer new_schedule",
    "Update": "__call__",
    "Policy": "choose greedy state_fields recorded scalars",
    "GradientStep": "step",
    "Parameters": "soft_update",
    "NetworkParameters": "copy",
}


def literal(value: Any) -> str:
    return repr(value).replace("'", '"')


def signature(function: Any) -> str:
    """With no types, and no `self`."""
    whole = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(kept)).replace("'", '"')


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def prose(thing: Any) -> Iterator[str]:
    """A docstring's paragraphs. Those such as `Args:` become tables."""
    for paragraph in (inspect.getdoc(thing) or "").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if not re.fullmatch(r"\w+:", heading):
            yield paragraph
            continue
        entries = (entry.split(":", 1) for entry in re.split(r"\n    (?=\S)", f"\n{body}")[1:])
        rows = ([f"`{name}`", " ".join(text.split())] for name, text in entries)
        yield table([{"Args:": "Argument"}.get(heading, heading[:-2]), "Meaning"], rows)


def entry(name: str, thing: Any, *, is_called: bool = True) -> Iterator[str]:
    yield f"### `{name}`"
    if is_called and callable(thing):
        yield f"`{name}{signature(thing)}`"
    yield from prose(thing)


def members(prefix: str, kind: type) -> Iterator[str]:
    owners = [base for base in kind.__mro__ if base.__module__.startswith(krp.__name__)]
    for name, member in (pair for owner in owners for pair in vars(owner).items()):
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property)):
            yield from entry(f"{prefix}.{name}", member)


def settings() -> Iterator[str]:
    yield from prose(CommonConfig)
    fields: dict[str, dict[str, Any]] = {}
    for agent in AGENTS:
        for field in dataclasses.fields(agent.algorithm_type.config_type):
            fields.setdefault(field.name, {})[agent.__name__] = field
    rows = []
    for name, owners in fields.items():
        default = defaults_text({agent: f"`{literal(f.default)}`" for agent, f in owners.items()})
        users = "all" if len(owners) == len(AGENTS) else ", ".join(owners)
        rows.append([f"`{name}`", default, next(iter(owners.values())).metadata["help"], users])
    yield table(["Name", "Default", "Meaning", "For"], rows)


def commands() -> Iterator[str]:
    yield from list(prose(cli))[1:]
    tables = [FitOptions, EvaluateOptions, PlayOptions, SweepOptions]
    known = {
        name
        for kind in [*tables, *(a.algorithm_type.config_type for a in AGENTS)]
        for name in kind.names()
    }
    for name, parser in subparsers().items():
        yield from (f"### `krp {name}`", parser.description)
        own = [a for a in parser._actions if a.dest not in {"help", *known} or not a.option_strings]
        names = ([*action.option_strings, action.metavar or action.dest][0] for action in own)
        rows = ([f"`{name}`", action.help] for name, action in zip(names, own, strict=True))
        yield table(["Argument", "Meaning"], rows)


def extending() -> Iterator[str]:
    yield "[The guide](extending.md) shows how these names of `krp.extend` fit together."
    parts = {name: getattr(krp.extend, name) for name in krp.extend.__all__}
    rules = (f"`{name}` ({part.expected})" for name, part in parts.items() if name.isupper())
    yield f"`keras` and `tf` load on first use. The rules for a setting are {', '.join(rules)}."
    for name, part in parts.items():
        is_made = inspect.isfunction(part) or name in ("ActionNoise", "EpsilonGreedy", "Parameters")
        if not (name.isupper() or name in ("keras", "tf", "AgentConfig")):
            yield from entry(f"extend.{name}", part, is_called=is_made)
        for method in EXTENSION_METHODS.get(name, "").split():
            yield from entry(f"{name}.{method}", getattr(part, method))


def subparsers() -> dict[str, Any]:
    actions = cli.new_parser()._actions
    return next(a.choices for a in actions if isinstance(a, argparse._SubParsersAction))


def blocks() -> Iterator[str]:
    yield from (INTRODUCTION, "## Agents")
    for agent in AGENTS:
        yield from entry(f"krp.{agent.__name__}", agent)
    yield from ("## Settings", *settings())
    yield from ("## Members of an agent", *prose(Agent), *members("agent", Agent))
    yield from (*prose(Envs), *members("agent.envs", Envs))
    yield from ("## Functions", *entry("krp.load", krp.load), *entry("krp.sweep", krp.sweep))
    for function in (krp.evaluate, krp.compare, krp.accelerate, krp.run_parallel, krp.restore_best):
        yield from entry(f"krp.{function.__name__}", function)
    yield "## Results"
    for kind in (krp.History, krp.Evaluation, krp.Video, krp.Comparison, krp.SweepResult):
        yield from entry(f"krp.{kind.__name__}", kind, is_called=False)
        yield from members(kind.__name__, kind)
    base = krp.callbacks.Callback
    yield from ("## Callbacks", *entry("Callback", base, is_called=False))
    yield from members("Callback", base)
    for name in krp.callbacks.__all__:
        yield from entry(name, getattr(krp.callbacks, name)) if name != "Callback" else ()
    errors = krp.EnvError, krp.DivergenceError, krp.RunError
    yield from ("## Errors", *list(prose(inspect.getmodule(krp.RunError)))[1:])
    yield table(["Error", "Cause"], ([f"`krp.{e.__name__}`", e.__doc__] for e in errors))
    yield from ("## Command line", *commands())
    yield from ("## Extending", *extending())


def reference() -> str:
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    FILE.write_text(reference(), encoding="utf-8")
