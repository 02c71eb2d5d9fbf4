"""`run_parallel`: both ends of the calls between an actor's `run` and the calling process."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import TYPE_CHECKING, Any

from keras_rl_parallel.common.arrays import Array
from keras_rl_parallel.compat._common.actor_copies import ask_to_save
from keras_rl_parallel.compat._common.parallel import DropInProgram, Save
from keras_rl_parallel.compat.pylessons._model import write_whole_model
from keras_rl_parallel.envs.checked import parameters_of
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.loop import Loop
from keras_rl_parallel.handwritten.program import checked_fit_arguments
from keras_rl_parallel.io.weights_file import write_weights_file
from keras_rl_parallel.training.results import History

if TYPE_CHECKING:
    from keras_rl_parallel.compat.pylessons._agent import DQNAgent

_LEARNER_METHODS = [("_learn",), ("_update_target",), ("_plot_next_episode",)]
_STORED = ("epsilon", "_explore_probability", "_plotted", "scores", "episodes", "average")


def run_parallel(agent: DQNAgent, given: dict[str, Any]) -> History:
    arguments = checked_fit_arguments({"episodes": agent.EPISODES} | given, "`run_parallel`")
    start = functools.partial(_run_in_actor, arguments.pop("max_episode_steps", None))
    run = agent._drop_in_models.prepare(agent._current_rule, agent._current_hyperparameters.gamma)
    agent._plotted, replay = len(agent.scores), agent._used_memory.replay
    program = _Program(Loop(agent, start, _LEARNER_METHODS), run, always_stored=_STORED)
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


class _Program(DropInProgram):
    def code(self) -> list[object]:
        return [type(self._agent), self._agent._arguments]

    def set_state(self, state: dict[str, Any], arrays: dict[str, Array]) -> None:
        if "attributes" in state:
            super().set_state(state, arrays)
        else:  # Format 1 has these as JSON.
            vars(self._agent).update({name: state[name.lstrip("_")] for name in _STORED})

    def _on_save(self, method: str, given: Any, keywords: Any, line: int, is_last: bool) -> None:
        agent, models = self._agent, self._models
        write = {
            "save": lambda: agent.save(*given, **keywords),
            "model.save": lambda: write_whole_model(models, agent.gamma, agent._output(*given)),
            "model.save_weights": lambda: write_weights_file(agent.model, agent._output(*given)),
        }
        name = repr((*given, *keywords.values()))
        self._save_in_turn(Save(name, write[method], line, self._actor), is_closing=is_last)


def _run_in_actor(limit: int | None, agent: Any, link: ActorLink) -> None:
    """`PlotModel` and `save` run in the calling process, also as a subclass has them."""

    def plot(score: Any, episode: int, *more: Any, **keywords: Any) -> str:
        link.end_episode()
        agent._plot_next_episode(score, *more, **keywords)
        return agent._record_score(score, episode)

    def act_by_shared_step(state: Any, decay_step: Any = None, *more: Any, **keywords: Any) -> Any:
        link.begin_step()
        shared = () if decay_step is None else (link.step + 1,)
        return own_act(state, *shared, *more, **keywords)

    own_act = agent.act
    if "decay_step" in list(parameters_of(own_act))[1:2]:
        agent.act = act_by_shared_step
    agent.PlotModel = plot
    agent.save = lambda *given, **keywords: ask_to_save(link, "save", given, keywords)
    agent.EPISODES = agent.EPISODES if link.episodes is None else link.episodes
    agent.env.on_reset = link.end_episode
    if limit:
        agent.env.limit_episodes(limit)
    with contextlib.closing(agent.env):
        agent.run()
