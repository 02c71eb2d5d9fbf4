"""`run_parallel`: both ends of the calls between an actor's `run` and the calling process."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.compat._common.actor_copies import pickle_for_actors
from keras_rl_parallel.compat._common.script import ActorLink
from keras_rl_parallel.compat._common.script_program import ScriptProgram, checked_fit_arguments
from keras_rl_parallel.compat.pylessons._model import write_whole_model
from keras_rl_parallel.envs.checked import parameters_of
from keras_rl_parallel.io.weights_file import write_weights_file
from keras_rl_parallel.training.results import History
from keras_rl_parallel.training.run import Run

if TYPE_CHECKING:
    from keras_rl_parallel.compat.pylessons._agent import DQNAgent


def run_parallel(agent: DQNAgent, given: dict[str, Any]) -> History:
    arguments = checked_fit_arguments({"episodes": agent.EPISODES} | given, "`run_parallel`")
    limit = arguments.pop("max_episode_steps", None)
    run = agent._drop_in_models.prepare(agent._current_rule, agent._current_hyperparameters.gamma)
    program, replay = _Program(agent, run, limit), agent._used_memory.replay
    try:
        history = program.fit(
            str(agent.env_name), arguments, replay, epsilon=lambda: agent._explore_probability
        )
    finally:
        agent._plot.draw()
    if history.stop_reason not in ("episodes", "returned"):
        warnings.warn(
            f"The run ended ({history.stop_reason}) before `run` returned, so what follows its "
            "loop, such as a `save`, was skipped. The agent holds the result: save it yourself.",
            stacklevel=3,
        )
    return history


def _stock() -> type[DQNAgent]:
    from keras_rl_parallel.compat.pylessons._agent import DQNAgent

    return DQNAgent


class _Program(ScriptProgram):
    def __init__(self, agent: DQNAgent, run: Run, limit: int | None) -> None:
        super().__init__(agent._drop_in_models, run)
        self._agent = agent
        self._limit = limit
        self._epsilon_step = 0
        self._plotted = len(agent.scores)

    def script(self) -> bytes:
        agent, steps = self._agent, self._run.history.steps
        agent._decayed_until = steps
        start = functools.partial(_run_in_actor, self._limit)
        return pickle_for_actors(
            agent, self._drop_in_models, start, steps, agent._current_rule.optimizers
        )

    def code(self) -> list[object]:
        return [type(self._agent), self._agent._arguments]

    def get_state(self) -> Any:
        agent = self._agent
        return {
            "epsilon": float(agent.epsilon),
            "explore_probability": float(agent._explore_probability),
            "plotted": self._plotted,
            "scores": [score if type(score) is int else float(score) for score in agent.scores],
            "episodes": [int(episode) for episode in agent.episodes],
            "average": [float(average) for average in agent.average],
        }

    def set_state(self, state: Any) -> None:
        agent = self._agent
        agent.epsilon, agent._explore_probability = state["epsilon"], state["explore_probability"]
        self._plotted = state["plotted"]
        for name in ("scores", "episodes", "average"):
            getattr(agent, name)[:] = state[name]

    def _answer(self, name: str, *arguments: Any) -> None:
        agent = self._agent
        match name, arguments:
            case "replay", _ if agent._used_memory:
                agent._learn()
            case "update_target_model", _:
                _stock().update_target_model(agent)
            case "epsilon", (step, *values) if step >= self._epsilon_step:
                self._epsilon_step, (agent.epsilon, agent._explore_probability) = step, values
            case "PlotModel", (score, more, keywords):
                self._plotted += 1
                agent.PlotModel(score, self._plotted - 1, *more, **keywords)
            case "save", (given, keywords):
                save = functools.partial(agent.save, *given, **keywords)
                self._save_in_turn(repr((*given, *keywords.values())), save)
            case "model.save", (file,):
                save = functools.partial(
                    write_whole_model, self._drop_in_models, agent.gamma, agent._output(file)
                )
                self._save_in_turn(file, save)
            case "model.save_weights", (file,):
                save = functools.partial(
                    write_weights_file, self._drop_in_models.models[0], agent._output(file)
                )
                self._save_in_turn(file, save)


def _run_in_actor(limit: int | None, agent: Any, link: ActorLink) -> None:
    """`PlotModel` and `save` run in the calling process, also as a subclass has them."""

    def end_episode() -> None:
        link.end_episode()
        link.call("epsilon", link.step, agent.epsilon, agent._explore_probability)

    def plot(score: Any, episode: int, *more: Any, **keywords: Any) -> str:
        end_episode()
        link.call("PlotModel", score, more, keywords)
        return _stock().PlotModel(agent, score, episode)

    def act_by_shared_step(state: Any, decay_step: Any = None, *more: Any, **keywords: Any) -> Any:
        link.begin_step()
        shared = () if decay_step is None else (link.step + 1,)
        return own_act(state, *shared, *more, **keywords)

    own_act = agent.act
    if "decay_step" in list(parameters_of(own_act))[1:2]:
        agent.act = act_by_shared_step
    agent.PlotModel = plot
    agent.save = lambda *given, **keywords: link.call("save", given, keywords)
    agent.EPISODES = agent.EPISODES if link.episodes is None else link.episodes
    agent.env.on_reset = end_episode
    if limit:
        agent.env.limit_episodes(limit)
    with contextlib.closing(agent.env):
        agent.run()
    end_episode()
