"""Turns a sweep file into the arguments of `sweep`."""

import functools
from pathlib import Path
from typing import Any

from keras_rl_parallel.agents.builtin import agent_class
from keras_rl_parallel.algorithms.base import ALGORITHMS
from keras_rl_parallel.cli.flags import import_code, parse_value
from keras_rl_parallel.cli.toml_file import TomlFile, plain_key
from keras_rl_parallel.common.settings import FLAG, NUMBER, refuse_unknown
from keras_rl_parallel.compat.pylessons import DQNAgent
from keras_rl_parallel.envs import lookup
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.sweeps.definition import at
from keras_rl_parallel.sweeps.options import SweepOptions, checked_fit_options
from keras_rl_parallel.sweeps.space import Space

_TOP_KEYS = ("agents", "envs", "env_kwargs", "space", "score", "fit_options", *SweepOptions.names())
_NETWORKS = ("model", "actor", "critic")
_RANGE_KEYS = ("low", "high", "log", "step")
_MOVE_UP = "Move it above the first [table]: a key belongs to the table before it."
_HINTS = {"env": "Did you mean `envs`?", "seed": "Did you mean `seeds`?"}


def sweep_arguments(file: TomlFile) -> dict[str, Any]:
    """An error has the `place` of the key that it is about."""
    folder, arguments = file.path.absolute().parent, dict[str, Any]()
    rules = {name: SweepOptions.__dataclass_fields__[name] for name in SweepOptions.names()}
    readers: dict[str, Any] = {"agents": _agents, "envs": _envs, "fit_options": _fit_options}
    readers["env_kwargs"] = _env_kwargs
    content = _table(file.content, "the file")
    for key, value in sorted(content.items(), key=lambda entry: entry[0] == "space"):
        with at(key):
            refuse_unknown([key], _TOP_KEYS, "A sweep file", _HINTS)
            if key in readers:
                arguments[key] = readers[key](value, folder)
            elif key == "space":
                kinds = [agent.func for agent in arguments.get("agents", {}).values()]
                arguments[key] = _space(value, folder, exact=any(map(_is_drop_in, kinds)))
            elif key == "score":
                is_code = ".py:" in _text(value, key)
                arguments[key] = _code(value, folder) if is_code else value
            elif key == "run_dir":
                is_auto = _text(value, key) == "auto"
                arguments[key] = value if is_auto else folder / Path(value).expanduser()
            else:
                arguments[key] = rules[key].metadata["rule"].check(key, _value(value))
    for key, example in (("agents", "d3qn"), ("envs", "CartPole-v1")):
        with at(key):
            if key not in arguments:
                raise ValueError(f'The file has no `{key}`. Start it with {key} = ["{example}"].')
    return arguments


def _agents(given: Any, folder: Path) -> dict[str, Any]:
    if not isinstance(given, dict):
        given = {_text(name, "agents"): {} for name in _listed(given)}
    agents = {}
    for name, entry in given.items():
        with at("agents", name):
            _refuse_misplaced(name, not isinstance(entry, dict))
            entry = {"algorithm": entry} if isinstance(entry, str) else entry
            settings = _table(entry, f"agent {name!r}")
        with at("agents", name, "algorithm"):
            kind = _algorithm(_text(settings.pop("algorithm", name), "algorithm"), folder)
        if _is_drop_in(kind):
            settings = {key: it for key, it in entry.items() if plain_key(key) != "algorithm"}
        for key, value in settings.items():
            with at("agents", name, key):
                _refuse_misplaced(key)
                settings[key] = _setting(key, value, folder)
        agents[name] = functools.partial(kind, **settings)
    return agents


def _is_drop_in(kind: Any) -> bool:
    """Its keys are taken as they are: it has both `EPISODES` and `episodes`."""
    return isinstance(kind, type) and issubclass(kind, DQNAgent)


def _algorithm(name: str, folder: Path) -> Any:
    if ":" in name:
        return _code(name, folder)
    if name.strip().lower() not in ALGORITHMS:
        raise ValueError(
            f"Expected `algorithm` to be one of {', '.join(sorted(ALGORITHMS))}, or "
            "'file.py:ClassName'. "
            f"Received: {name!r}. For one of your own, name its file with --import."
        )
    return agent_class(name)


def _envs(given: Any, folder: Path) -> dict[str, Any]:
    """An env is a name, or a table with that as `env` and with `env_kwargs` of its own."""
    if not isinstance(given, dict):
        given = {_text(name, "envs").strip(): name for name in _listed(given)}
    envs: dict[str, Any] = {}
    for name, env in given.items():
        with at("envs", name):
            _refuse_misplaced(name)
            entry = _table(env, "an env") if isinstance(env, dict) else {"env": env}
            refuse_unknown(entry, ("env", "env_kwargs"), f"The env {name!r}", {})
            envs[name] = _beside(_text(entry.get("env", name), "envs"), folder)
            if "env_kwargs" in entry:
                own = _env_kwargs(entry["env_kwargs"], folder)
                envs[name] = EnvSource.of(envs[name]).with_kwargs(own)
    return envs


def _env_kwargs(given: Any, folder: Path) -> dict[str, Any]:
    """The names and values are the env's own, and so are taken as they are."""
    if not isinstance(given, dict):
        raise TypeError(f"Expected `env_kwargs` to be a table. Received: {given!r:.200}")
    return given


def _space(given: Any, folder: Path, *, exact: bool) -> dict[str, Any]:
    space = dict(given) if exact and isinstance(given, dict) else _table(given, "`space`")
    for name, values in space.items():
        with at("space", name):
            _refuse_misplaced(name)
            if isinstance(values, dict):
                space[name] = _range(name, _table(values, name))
            else:
                space[name] = [_setting(name, value, folder) for value in _listed(values)]
            Space({name: space[name]})
    return space


def _range(name: str, given: dict[str, Any]) -> Any:
    from optuna.distributions import FloatDistribution, IntDistribution

    refuse_unknown(given, _RANGE_KEYS, f"The range of `{name}`", {})
    fields = {key: _value(value) for key, value in given.items()}
    log = FLAG.check("log", fields.pop("log", False))
    for key in dict.fromkeys(["low", "high", *fields]):
        NUMBER.check(key, fields.get(key))
    kinds = [agent.config_type.__dataclass_fields__.get(name) for agent in ALGORITHMS.values()]
    is_fraction = any(field and "int" not in str(field.type) for field in kinds)
    is_whole = not is_fraction and all(isinstance(value, int) for value in fields.values())
    try:
        return (IntDistribution if is_whole else FloatDistribution)(**fields, log=log)
    except ValueError as error:
        raise ValueError(f"The range of `{name}` is impossible: {error}") from None


def _fit_options(given: Any, folder: Path) -> dict[str, Any]:
    options = _table(given, "`fit_options`")
    for key, value in options.items():
        with at("fit_options", key):
            _refuse_misplaced(key, key != "verbose")
            is_text = key in ("eval_env", "demonstrations")
            options[key] = _beside(_text(value, key), folder) if is_text else _value(value)
            if key == "demonstrations" and (folder / value).exists():
                options[key] = str(folder / value)
            checked_fit_options({key: options[key]})
    return options


def _refuse_misplaced(key: str, is_suspect: bool = True) -> None:
    if is_suspect and key in _TOP_KEYS:
        raise TypeError(f"`{key}` is a setting of the sweep itself. {_MOVE_UP}")


def _setting(name: str, value: Any, folder: Path) -> Any:
    return _code(_text(value, name), folder) if name in _NETWORKS else _value(value)


def _value(value: Any) -> Any:
    """A number, a flag or None may be in quotes, and a word may be in capitals."""
    if isinstance(value, list):
        return [_value(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    known = {"true": True, "false": False, "auto": word, "full": word, "halving": word, "pbt": word}
    return known.get(word, parse_value(value.strip()))


def _code(name: str, folder: Path) -> Any:
    if ":" not in name:
        raise ValueError(f"Expected a name like 'file.py:function'. Received: {name!r}")
    name = lookup.absolute(_beside(name, folder))
    import_code(name.rpartition(":")[0])
    return lookup.find(name)


def _beside(name: str, folder: Path) -> str:
    """A file's path is taken from the sweep file's folder, if it is there."""
    origin, _, member = name.strip().rpartition(":")
    path = folder / origin.replace("\\", "/")
    return f"{path}:{member}" if origin.endswith(".py") and path.is_file() else name.strip()


def _table(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"Expected {what} to be a table. Received: {value!r:.200}")
    table = {plain_key(key): item for key, item in value.items()}
    if len(table) < len(value):
        raise ValueError(f"A key of {what} is given twice, in different spellings.")
    return table


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"Expected `{name}` to be text in quotes. Received: {value!r:.200}")
    if any(letter < " " for letter in value):
        raise ValueError(f"`{name}` reads as {value!r}. Write a path with / or in 'single quotes'.")
    return value
