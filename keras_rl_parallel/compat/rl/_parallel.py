"""`fit(actors=...)`: actors run the agent's own loop, and updates keep their cadence in steps."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import string
from typing import TYPE_CHECKING, Any

from keras_rl_parallel import callbacks as native
from keras_rl_parallel.actors.messages import Result
from keras_rl_parallel.callbacks.base import BuiltInCallback, Logs, Progress
from keras_rl_parallel.compat._common.old_env import OldApiEnv
from keras_rl_parallel.compat._common.parallel import DropInProgram
from keras_rl_parallel.compat.rl import callbacks, core
from keras_rl_parallel.compat.rl.policy import LinearAnnealedPolicy
from keras_rl_parallel.compat.rl.random import AnnealedGaussianProcess
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.program import checked_fit_arguments
from keras_rl_parallel.training.run import Run
from keras_rl_parallel.training.state import RunState
from keras_rl_parallel.training.trainer import Trainer

if TYPE_CHECKING:
    from keras_rl_parallel.compat.rl._replay_agent import ReplayAgent

_STEP_HOOKS = [
    f"on_{event}_{moment}"
    for event in ("step", "action", "batch", "train_batch")
    for moment in ("begin", "end")
]
_KEPT_IN_STEP = [("step",), ("random_process", "n_steps")]  # By `_InActor`.
_MOST_STEPS_UNTOLD = 10_000  # An episode may never end.


def fit_in_actors(
    agent: ReplayAgent, env: Any, terms: Any, hooks: list[Any], given: dict[str, Any]
) -> Any:
    arguments = checked_fit_arguments(given, "`fit`")
    natives = [hook for hook in hooks if isinstance(hook, native.Callback)]
    hooks = [hook for hook in hooks if hook not in natives]
    _refuse_what_needs_the_env(agent, hooks)
    limit = arguments.pop("max_episode_steps", None)
    with core._opened(env) as old_env:
        agent.reset_states()
        observation = agent._processor.process_observation(old_env.reset())
        agent._claim_memory(observation)
        agent._outputs([agent.memory.get_recent_state(observation)])  # A wrong shape fails here.
    run = agent._drop_in_models.prepare(agent._current_rule, agent.gamma)
    run.state, run.buffer = RunState(run.state.seed), None  # Each `fit` counts its steps from 0.
    told, history = agent._begin(hooks, _EnvInActors(), {"nb_steps": arguments["steps"]})
    relay = _CallbackAdapter(agent, told)
    start = functools.partial(_train_in_actor, old_env, terms, limit, relay.wants_steps)
    program = _Program(Loop(agent, start, (), ignored=_KEPT_IN_STEP), run, relay)
    did_abort = False
    try:
        arguments["callbacks"] = [relay, *natives]
        program.fit(EnvSource.of(env).name, arguments, agent._replay)
    except KeyboardInterrupt:
        did_abort = True
    history.run, agent.step = run.history, run.history.steps
    # From the run, which also has the episodes from before it was resumed.
    names = {"episode_reward": "episode_return", "nb_episode_steps": "episode_length"}
    for name, column in (names | {"nb_steps": "step"}).items():
        history.history[name] = list(run.history.history[column])
    history.epoch = list(range(len(history.history["nb_steps"])))
    told.on_train_end({"did_abort": did_abort})
    return history


def _refuse_what_needs_the_env(agent: ReplayAgent, hooks: list[Any]) -> None:
    needs = ["`memory_interval`"] * (agent.memory_interval > 1)
    for hook in hooks:
        if isinstance(hook, callbacks.Visualizer):
            needs.append("`visualize=True`")
        elif isinstance(hook, callbacks.ModelIntervalCheckpoint):
            fields = {field for _, field, *_ in string.Formatter().parse(str(hook.filepath))}
            needs += [f"{{{field}}} in a checkpoint's path" for field in fields - {None, "step"}]
    if needs:
        raise ValueError(
            f"{', '.join(needs)} needs the env in this process, but with `actors` it runs in "
            "others. Leave out one or the other."
        )


def _has_step_hooks(hook: Any) -> bool:
    """Of the user's own, or those that fill the lists which a subclass of a logger may read."""
    loggers = callbacks.TrainEpisodeLogger, callbacks.TrainIntervalLogger
    if isinstance(hook, loggers):
        return True
    homes = (getattr(getattr(hook, name, None), "__module__", "keras.") for name in _STEP_HOOKS)
    return not all(home.startswith(("keras.", "keras_rl_parallel.")) for home in homes)


class _EnvInActors:
    """What a callback has for its `env`."""

    @property
    def original(self) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A callback uses the env's `{name}`, which needs the env in this process. With "
            "`actors` it runs in others: leave that out, or move this into the env or a wrapper."
        )

    def __setattr__(self, name: str, value: Any) -> None:
        self.__getattr__(name)


class _Program(DropInProgram):
    def __init__(self, loop: Loop, run: Run, relay: _CallbackAdapter) -> None:
        super().__init__(loop, run)
        self._relay = relay

    def start_actors(self, *arguments: Any) -> Any:
        self._agent.step = self._run.history.steps
        return super().start_actors(*arguments)

    def on_result(self, result: Result, trainer: Trainer) -> None:
        super().on_result(result, trainer)
        agent = self._agent
        for _ in range(len(result.chunk or ())):
            agent._learn_at(agent.step)
            agent.step += 1

    def _on_step(self, step: int, logs: Logs) -> None:
        self._relay.take_step(self._actor, step, logs)

    def _on_save(self, *arguments: Any) -> None:
        raise RuntimeError("An actor cannot save the model. Use a callback's `on_episode_end`.")


class _CallbackAdapter(BuiltInCallback):
    """Tells keras-rl's callbacks what the run tells ours. An episode's steps are told together."""

    def __init__(self, agent: ReplayAgent, told: callbacks.CallbackList) -> None:
        self._theirs, self._told = agent, told
        by_steps = [*filter(_has_step_hooks, told.callbacks)]
        self._by_steps, self.wants_steps = callbacks.CallbackList(by_steps), bool(by_steps)
        self._others = callbacks.CallbackList(c for c in told.callbacks if c not in by_steps)
        self._steps: dict[int, list[tuple[int, Logs]]] = collections.defaultdict(list)  # By actor.
        self._episodes = 0  # That have been begun.
        self._metrics = agent._metric_values(None)

    def take_step(self, actor: int, step: int, logs: Logs) -> None:
        if self._steps[actor] and (step == 0 or len(self._steps[actor]) == _MOST_STEPS_UNTOLD):
            self._tell_steps(actor)  # Of an episode that a fault has broken, or that goes on.
        self._steps[actor].append((step, logs))

    def on_train_end(self, logs: Logs) -> None:
        for actor in [actor for actor, steps in self._steps.items() if steps]:
            self._steps[actor].pop()  # A step counts only once the next has completed it.
            self._tell_steps(actor)
            self._episodes += 1

    def _tell_steps(self, actor: int) -> None:
        told, episode = self._by_steps, self._episodes
        self._told.on_episode_begin(episode)
        for step, logs in self._steps.pop(actor, ()):
            told.on_step_begin(step)
            told.on_action_begin(logs["action"])
            told.on_action_end(logs["action"])
            told.on_step_end(step, logs | {"episode": episode, "metrics": self._metrics})

    def on_train_begin(self, logs: Logs) -> None:
        self._episodes = len(self.agent.history.history["step"])

    def on_episode_end(self, episode: int, logs: Logs) -> None:
        self._tell_steps(logs["actor"])
        self._episodes += 1
        self._others._on_actors_progress(self.agent.history.steps, self._metrics)
        result = {
            "episode_reward": logs["episode_return"],
            "nb_episode_steps": logs["episode_length"],
        }
        self._told.on_episode_end(episode, result | {"nb_steps": logs["step"]})
        self.agent.stop_training |= self._theirs.stop_training

    def on_progress(self, progress: Progress) -> None:
        means = {name: v for name, v in progress.scalars.items() if name.startswith("learner/")}
        if means:
            policy = getattr(self._theirs, "policy", None)
            if isinstance(policy, LinearAnnealedPolicy):
                setattr(policy.inner_policy, policy.attr, policy.get_current_value())
            self._metrics = self._theirs._metric_values(means)
        self._others._on_actors_progress(progress.step, self._metrics)


class _InActor(callbacks.Callback):
    """Puts an actor's schedules on the run's count of steps, and perhaps sends each step's logs."""

    def __init__(self, agent: Any, link: ActorLink, sends_steps: bool) -> None:
        self._agent, self._link, self._sends_steps = agent, link, sends_steps

    def on_step_end(self, step: int, logs: Any = None) -> None:
        if self._sends_steps:
            self._link.call("step", step, logs)

    def on_step_begin(self, step: int, logs: Any = None) -> None:
        self._link.begin_step()
        self._agent.step = self._link.step
        if isinstance(
            noise := getattr(self._agent, "random_process", None), AnnealedGaussianProcess
        ):
            noise.n_steps = max(noise.n_steps, self._link.step)


def _train_in_actor(
    env: OldApiEnv, terms: Any, limit: int | None, sends_steps: bool, agent: Any, link: ActorLink
) -> None:
    if limit:
        env.limit_episodes(limit)
    with contextlib.closing(env):
        told = callbacks.CallbackList([_InActor(agent, link, sends_steps)])
        agent._train(env, terms, told, math.inf)
