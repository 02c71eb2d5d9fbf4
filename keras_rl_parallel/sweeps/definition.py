"""The arguments of `sweep`, checked before any process starts, and the candidates they make."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras_rl_parallel.agents.hints import renamings_for
from keras_rl_parallel.common import pickling
from keras_rl_parallel.common.errors import EnvError, RunError
from keras_rl_parallel.common.limits import MOST_TRIALS
from keras_rl_parallel.common.settings import refuse_unknown
from keras_rl_parallel.common.text import counted
from keras_rl_parallel.envs.copies import CannotCopy
from keras_rl_parallel.envs.object_graph import is_env
from keras_rl_parallel.envs.source import EnvSource, InspectedEnv
from keras_rl_parallel.networks.validation import SpaceMismatch
from keras_rl_parallel.sweeps.agent_specs import AgentSpec, agent_spec_of
from keras_rl_parallel.sweeps.options import Scorer, SweepOptions, checked_fit_options
from keras_rl_parallel.sweeps.records import Candidate, SweepRecord, Trial
from keras_rl_parallel.sweeps.space import Space
from keras_rl_parallel.training.options import FitOptions

_HINTS = {
    "seed": "Use `seeds`.",
    **dict.fromkeys(FitOptions.names(), "That is an argument of `fit`, for `fit_options`."),
    **dict.fromkeys(SweepOptions.names(), "That is an argument of the sweep itself."),
}


@contextlib.contextmanager
def at(*place: str) -> Iterator[None]:
    """Mark an error with the argument that it is about, so that a sweep file can give its line."""
    try:
        yield
    except (ValueError, TypeError) as error:
        vars(error).setdefault("place", place)
        raise


class Definition:
    """What a sweep is asked to do: its agents, envs, space, score and options."""

    def __init__(
        self,
        agents: Any,
        envs: Any,
        space: Mapping[str, Any] | None,
        score: Any,
        fit_options: Mapping[str, Any] | None,
        options: SweepOptions,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        self.options = options
        self.space = Space(space)
        self.scorer = Scorer(score)
        self.fit_options = checked_fit_options(fit_options)
        self.agent_specs: dict[str, AgentSpec] = {}
        for name, given in _named(agents, "agents", _agent_name).items():
            with at("agents", name):
                self.agent_specs[name] = agent_spec_of(name, given)
        self.envs: dict[str, InspectedEnv] = {}
        self.broken_envs: dict[str, str] = {}
        self.env_names = list(named := _named(envs, "envs", lambda env: EnvSource.of(env).name))
        for name, given in named.items():
            try:
                with at("envs", name):
                    self.envs[name] = _inspected(EnvSource.of(given).with_kwargs(env_kwargs), name)
            except EnvError as error:
                self.broken_envs[name] = str(error)
        if not self.envs:
            raise EnvError(next(iter(self.broken_envs.values())))
        given_eval_env = self.fit_options.pop("eval_env", None)
        with at("fit_options", "eval_env"):
            self.eval_env = None if given_eval_env is None else _inspected(given_eval_env)
        self.setting_names: dict[str, list[str]] = {}
        self.mismatches = self._find_mismatches()
        self._check_settings()
        self._check_size()
        self._check_copies()

    @property
    def trial_count(self) -> int:
        pairs = [(agent, env) for agent in self.agent_specs for env in self.envs]
        count = functools.partial(self.space.count, trials=self.options.trials)
        candidates = sum(
            count(self._varied(a)) for a, env in pairs if (a, env) not in self.mismatches
        )
        return candidates * len(self.options.seed_list)

    @property
    def terms(self) -> dict[str, Any]:
        def describe(agent_spec: AgentSpec) -> dict[str, Any]:
            keywords = agent_spec.keywords.items()
            settings = {name: Space(None).store(name, value) for name, value in keywords}
            return {"class": agent_spec.kind.__name__, "settings": settings}

        options = self.options
        terms = {
            "agents": {name: describe(agent_spec) for name, agent_spec in self.agent_specs.items()},
            "envs": self.env_names,
            "spaces": {name: str(env.spaces) for name, env in self.envs.items()},
            "space": self.space.describe(),
            "eval_env": self.eval_env and self.eval_env.source.name,
            **{name: self.fit_options.get(name) for name in ("max_episode_steps", "eval_episodes")},
            "seeds": options.seed_list,
            "score": self.scorer.name,
            **{name: getattr(options, name) for name in ("steps", "seconds", "trials", "method")},
        }
        return json.loads(json.dumps(terms))

    @property
    def code(self) -> list[object]:
        """The user's own objects that workers get."""
        envs = [env.source.code for env in filter(None, [*self.envs.values(), self.eval_env])]
        return [*envs, *self.agent_specs.values(), self.space, self.scorer, self.fit_options]

    def identities(self, name: str) -> list[list[str]]:
        """Of an env, and then of `eval_env` if there is one."""
        return [list(env.identity()) for env in filter(None, [self.envs[name], self.eval_env])]

    def new_record(self) -> SweepRecord:
        options, candidates = self.options, list[Candidate]()
        drawn = {
            agent: self.space.draw(self._varied(agent), options.trials, options.seed_list[0])
            for agent in self.setting_names
        }
        for env in self.env_names:
            for agent in self.agent_specs:
                reason = self.broken_envs.get(env) or self.mismatches.get((agent, env))
                status = (
                    "failed" if env in self.broken_envs else "skipped" if reason else "training"
                )
                for settings in [{}] if reason else drawn[agent]:
                    trials = [] if reason else [Trial(seed) for seed in options.seed_list]
                    fields = agent, env, dict(settings), trials, status, reason
                    candidates.append(Candidate(len(candidates), *fields))
        return SweepRecord(self.terms, candidates)

    def check_resumes(self, record: SweepRecord, path: object) -> None:
        """Its time may be changed, but not taken away or added."""
        for name in self.broken_envs.keys() & record.profiles.keys():
            raise EnvError(self.broken_envs[name])
        for name, ours in self.terms.items():
            theirs = record.terms.get(name)
            if name == "spaces":  # An env that could not be made at first has no candidates.
                theirs, ours = (
                    {env: it.get(env) for env in record.profiles} for it in (theirs or {}, ours)
                )
            if theirs != ours and not (name == "seconds" and theirs and ours):
                advice = "To train its winners on, use `refine`. " if name == "steps" else ""
                raise RunError(
                    f"Cannot resume {path} with other `{name}`. The sweep has: {theirs}. This call "
                    f"has: {ours}. {advice}Call it as before, or choose another `run_dir`."
                )

    def settings_of(self, candidate: Candidate) -> dict[str, Any]:
        layers = [candidate.settings, *(each["settings"] for each in candidate.refinements)]
        return {name: value for layer in layers for name, value in self.space.values(layer).items()}

    def check_changes(self, candidates: list[Candidate], changes: Mapping[str, Any]) -> None:
        agents = list(dict.fromkeys(candidate.agent for candidate in candidates))
        known = [name for agent in agents for name in self.setting_names[agent]]
        refuse_unknown(
            changes, dict.fromkeys(known), " or ".join(agents), _HINTS | renamings_for(known)
        )
        for agent in agents:
            for name in changes.keys() & self.setting_names[agent]:
                self.agent_specs[agent].check_value(name, changes[name])
                if not self.agent_specs[agent].can_change(name, changes[name]):
                    raise ValueError(
                        f"`{name}` cannot change once training has begun. Put it in the `space` of "
                        "a new sweep."
                    )

    def _varied(self, agent: str) -> list[str]:
        return [name for name in self.space.names if name in self.setting_names[agent]]

    def _find_mismatches(self) -> dict[tuple[str, str], str]:
        mismatches = {}
        for agent, agent_spec in self.agent_specs.items():
            for name, env in self.envs.items():
                try:
                    agent_spec.check_spaces(env.spaces)
                    if self.eval_env and not self.eval_env.spaces.fits(env.spaces):
                        raise SpaceMismatch(
                            f"`eval_env` has {self.eval_env.spaces}, not {env.spaces}."
                        )
                    if agent not in self.setting_names:
                        self.setting_names[agent] = agent_spec.setting_names(env)
                except SpaceMismatch as error:
                    mismatches[agent, name] = str(error)
        if not self.setting_names:
            raise ValueError(f"No agent fits any env. {next(iter(mismatches.values()))}")
        return mismatches

    def _check_settings(self) -> None:
        for agent, names in self.setting_names.items():
            for name, value in self.agent_specs[agent].keywords.items():
                with at("agents", agent, name):
                    refuse_unknown([name], names, f"Agent {agent!r}", _HINTS | renamings_for(names))
                    self.agent_specs[agent].check_value(name, value)
        known = dict.fromkeys(name for names in self.setting_names.values() for name in names)
        for name in self.space.names:
            with at("space", name):
                refuse_unknown(
                    [name],
                    known,
                    f"`space`: {' or '.join(self.setting_names)}",
                    _HINTS | renamings_for(known),
                )
                for agent in (a for a, names in self.setting_names.items() if name in names):
                    for value in self.space.values_to_check(name):
                        self.agent_specs[agent].check_value(name, value)

    def _check_size(self) -> None:
        if (trials := self.trial_count) > MOST_TRIALS:
            steps = self.options.steps
            raise ValueError(
                f"This sweep has {counted(trials, 'trial')}"
                + (f", up to {trials * steps:,} steps in all" if steps else "")
                + f", and the most that one may have is {MOST_TRIALS:,}. Use `trials` to draw "
                "fewer settings from the space."
            )

    def _check_copies(self) -> None:
        parts = {f"Agent {name!r}": agent_spec for name, agent_spec in self.agent_specs.items()}
        others = {"`space`": self.space, "`score`": self.scorer, "`fit_options`": self.fit_options}
        for name, part in (parts | others).items():
            try:
                pickling.dumps(part)
            except Exception as error:
                raise ValueError(
                    f"{name} cannot be sent to worker processes ({type(error).__name__}: {error}). "
                    "It must not refer to an open file, a lock or a connection."
                ) from None


def _inspected(env: Any, name: str | None = None) -> InspectedEnv:
    source = EnvSource.of(env)
    source = dataclasses.replace(source, name=name or source.name)
    inspected = source.inspect()
    try:
        source.portable()
    except CannotCopy as error:
        raise ValueError(
            f"The env {source.name} cannot be copied into worker processes ({error}). Pass a class "
            "or function that makes a new env and opens its own connections."
        ) from None
    return inspected


def _agent_name(agent: Any) -> str:
    return str(getattr(getattr(agent, "func", agent), "__name__", agent))


def _named(given: Any, argument: str, name_of: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        pairs = [(str(name), value) for name, value in given.items()]
    else:
        is_list = isinstance(given, Iterable) and not (isinstance(given, str) or is_env(given))
        pairs = [(name_of(value), value) for value in (given if is_list else [given])]
    if not pairs:
        raise ValueError(f"`{argument}` is empty. Give it at least one.")
    named: dict[str, Any] = {}
    for name, value in pairs:
        twins = [name, *(f"{name} {number}" for number in range(2, len(pairs) + 1))]
        named[next(twin for twin in twins if twin not in named)] = value
    return named
