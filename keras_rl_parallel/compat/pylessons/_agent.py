"""The PyLessons `DQNAgent`."""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from keras_rl_parallel.common.backend import keras
from keras_rl_parallel.common.settings import FRACTION, as_path, one_of
from keras_rl_parallel.compat._common.algorithms import UpdateSpec
from keras_rl_parallel.compat._common.memory import TransitionMemory
from keras_rl_parallel.compat._common.models import Name
from keras_rl_parallel.compat._common.old_env import OldApiEnv, as_old_api
from keras_rl_parallel.compat._common.q_agent import QAgent
from keras_rl_parallel.compat.pylessons import _model, _parallel
from keras_rl_parallel.compat.pylessons._frames import FromFrames
from keras_rl_parallel.compat.pylessons._per import Memory
from keras_rl_parallel.compat.pylessons._plot import ScorePlot
from keras_rl_parallel.envs.checked import parameters_of
from keras_rl_parallel.envs.source import EnvSource
from keras_rl_parallel.io.weights_file import WeightsMismatch
from keras_rl_parallel.learner.devices import Devices
from keras_rl_parallel.learner.optimizers import new_optimizer
from keras_rl_parallel.training.results import History

_FIRST_TUTORIALS_DECAY = 0.999
_FAILURE_REWARD = -100
_AVERAGED_EPISODES = 50


class _DefaultRate(float):
    """A default that the user has not replaced, so that it may follow the form of `act`."""


class _DefaultCount(int):
    """The same, for a whole number."""


class DQNAgent(FromFrames, QAgent):
    """A double, dueling DQN whose settings are plain attributes.

    Args:
        env_name: An id, or an env in any other form that `krp.D3QN` takes.
        variant: The tutorial, 1 to 6, whose defaults to take. By default 4, or 1 with no env.
        devices: Where updates run, as for `krp.D3QN`.
    """

    _redirected_to: Path | None = None

    def __init__(
        self, env_name: Any = None, *, variant: int | None = None, devices: Devices = "auto"
    ) -> None:
        self._use_devices(devices)
        if self._link:  # An actor's copy has its attributes already.
            if "_env" not in vars(self):
                self.env = OldApiEnv(env_name or "CartPole-v1", self._link.index)
            return
        variant = one_of(*range(1, 7)).check("variant", variant or (1 if env_name is None else 4))
        source = "CartPole-v1" if env_name is None else env_name
        self._variant, self._acts_by_step = variant, variant >= 4
        self._plot = ScorePlot()
        self._plotted, self._explore_probability = 0, 1.0
        self._memory = self._prioritized = TransitionMemory(1)
        weakref.finalize(self, self._plot.draw_at_exit)

        self.env_name = EnvSource.of(source).name
        self.env = source
        if variant > 1:
            self.env.seed(0)
        if variant > 1 and isinstance(source, str) and source.startswith("CartPole-v"):
            self.env._max_episode_steps = 4000  # The tutorials' own task is a longer CartPole.
        shape = getattr(getattr(self.env, "observation_space", None), "shape", None)
        actions = getattr(getattr(self.env, "action_space", None), "n", None)
        self.state_size = shape[0] if shape else None
        if variant == 6:
            self.state_size = self.REM_STEP, self.ROWS, self.COLS
            self.image_memory = np.zeros(self.state_size, np.float32)
        self.action_size = actions and int(actions)

        self.EPISODES = 1000
        self.memory = deque(maxlen=2000)
        self.MEMORY = Memory(10_000)
        self.gamma = 0.95
        self.epsilon = 1.0
        self.epsilon_min = 0.001 if variant == 1 else 0.01
        self.epsilon_decay = _DefaultRate(0.0005) if variant >= 4 else _FIRST_TUTORIALS_DECAY
        self.epsilon_greedy = variant == 4
        self.batch_size = 64 if variant == 1 else 32
        self.train_start: int = _DefaultCount(1000)
        self.ddqn = variant >= 2
        self.Soft_Update = False
        self.TAU = 0.1
        self.dueling = variant >= 3
        self.USE_PER = variant >= 5
        self.scores: list[Any] = []
        self.episodes: list[int] = []
        self.average: list[float] = []
        self.Save_Path = "Models"
        names = {2: "DDQN_{}.h5", 3: "Dueling DDQN_{}.h5", 6: "{}_PER_D3QN_CNN.h5"}
        file = names.get(variant, "{}_e_greedy.h5").format(self._env_label)
        self.Model_name = str(Path(self.Save_Path, file))
        if variant >= 3:
            Path(self.Save_Path).mkdir(exist_ok=True)

    @property
    def env(self) -> Any:
        """Speaks the old Gym API, whichever the env itself does."""
        return self._env

    @env.setter
    def env(self, env: Any) -> None:
        self._env = as_old_api(env)

    @property
    def MEMORY(self) -> Memory:
        """Takes the place of `memory` if `USE_PER` is on."""
        assert isinstance(self._prioritized, Memory)
        return self._prioritized

    @MEMORY.setter
    def MEMORY(self, memory: Memory) -> None:
        if not isinstance(memory, Memory):
            raise TypeError(
                "Expected `MEMORY` to be a `Memory` from keras_rl_parallel.compat.pylessons, in "
                f"place of the tutorial's PER.py. Received: {memory!r:.200}"
            )
        self._prioritized = self._claimed(memory)

    @property
    def epsilot_greedy(self) -> bool:
        """Tutorial 05's spelling of `epsilon_greedy`."""
        return self.epsilon_greedy

    @epsilot_greedy.setter
    def epsilot_greedy(self, value: bool) -> None:
        self.epsilon_greedy = value

    def act(self, state: Any, decay_step: int | None = None) -> Any:
        """The action; with `decay_step`, also the chance that it had of being random."""
        self._acts_by_step = decay_step is not None
        if decay_step is not None and self.epsilon_greedy:
            step = self._link.step + 1 if self._link else decay_step
            span = self.epsilon - self.epsilon_min
            chance = self.epsilon_min + span * math.exp(-self._decay_rate * step)
        else:
            if decay_step is not None:
                self._decay_epsilon()
            chance = self.epsilon
        self._explore_probability = chance
        action = self._epsilon_greedy(state, chance)
        return action if decay_step is None else (action, chance)

    def remember(self, state: Any, action: Any, reward: Any, next_state: Any, done: Any) -> None:
        memory = self._used_memory
        memory.append((state, action, reward, next_state, done))
        if self._is_first_form and len(memory) > self.train_start:
            self._decay_epsilon()

    def replay(self, done: Any = None) -> None:
        """One update, if enough is remembered. `done` is ignored."""
        waits = self._is_first_form or not isinstance(self.train_start, _DefaultCount)
        if len(self._used_memory) >= max(self.batch_size, self.train_start * waits):
            self._learn()

    def update_target_model(self) -> None:
        """Copy the model to the target, or with `Soft_Update` move it by `TAU`."""
        self._update_target()

    def PlotModel(self, score: Any, episode: int) -> str:
        """Record an episode's score. Returns the average of the last 50, cut to 5 characters."""
        average = self._record_score(score, episode)
        self._plot.update(
            self._output(self._picture_name), self.episodes, self.scores, self.average
        )
        if episode + 1 >= self.EPISODES:
            self._plot.draw()
        return average

    def save(self, name: Name) -> None:
        """Write the whole model."""
        self._drop_in_models.refresh_models()
        _model.write_whole_model(self._drop_in_models, self.gamma, self._output(name))
        if not self._drop_in_models.trainer:
            self._plot.draw()

    def load(self, name: Name) -> None:
        """Replace `model` and its target. A file of weights alone fills the present model."""
        self._refuse_in_actor("load a model")
        path = as_path(name)
        if (model := _model.read_whole_model(path)) is None:
            self.load_weights(path)
            return
        fitting = (None, *np.ravel(self.state_size).tolist()), (None, self.action_size)
        ours = self._built and self._built.models[0]
        if ours and ours.built and hasattr(ours, "input_shape"):
            fitting = ours.input_shape, ours.output_shape
        if None not in fitting[0][1:] and (model.input_shape, model.output_shape) != fitting:
            raise WeightsMismatch(
                f"{path} maps states of shape {model.input_shape} to Q-values of shape "
                f"{model.output_shape} (layer '{model.layers[-1].name}'), but this agent needs "
                f"{fitting[0]} and {fitting[1]}. Load it with the env that it was trained on."
            )
        rule = self._current_rule if ours else None
        optimizer = new_optimizer(rule.optimizers[0]) if rule else self._new_optimizer()
        model.compile(optimizer, rule.loss if rule else "mean_squared_error")
        self.model = model

    def run(self) -> None:
        """Train for `EPISODES`. Ending early costs -100, and a full-length episode saves."""
        decay_step = 0
        for episode in range(self.EPISODES):
            state, done, score = self._first_state(), False, 0
            while not done:
                decay_step, score = decay_step + 1, score + 1
                action, chance = self._act_in_own_form(state, decay_step)
                next_state, reward, done = self._next_state(action)
                is_full = done and self.env.was_cut
                reward = _FAILURE_REWARD if done and not is_full else reward
                self.remember(state, action, reward, next_state, done)
                state = next_state
                if done:
                    self._end_episode(episode, score, chance)
                if is_full:
                    print(f"Saving trained model as {self._saved_name}")
                    self.save(self._saved_name)
                    if self._variant == 1:
                        return
                self.replay()

    def test(self) -> None:
        """Load what `run` saved, and show `EPISODES` greedy episodes."""
        self.load(self._saved_name)
        for episode in range(self.EPISODES):
            state, done, score = self._first_state(), False, 0
            while not done:
                self.env.render()
                action = int(self._drop_in_models.act(state).argmax())
                state, _, done = self._next_state(action)
                score += 1
            print(f"episode: {episode}/{self.EPISODES}, score: {score}")

    def run_parallel(self, **fit_arguments: Any) -> History:
        """Run `run` in every actor, all feeding one learner. `EPISODES` is their total.

        It takes the arguments of `krp.D3QN.fit`, such as `actors`, `run_dir` and `resume`.
        """
        self._refuse_in_actor("start actors of its own")
        return _parallel.run_parallel(self, fit_arguments)

    def _output(self, name: Name) -> Path:
        path = as_path(name)
        return self._redirected_to / path.name if self._redirected_to else path

    def _build_model(self) -> keras.Model:
        for name in ("state_size", "action_size"):
            if getattr(self, name) is None:
                raise ValueError(
                    f"The env's spaces do not give `{name}`. Set it, or use an env with Box "
                    "observations and Discrete actions."
                )
        shape = np.ravel(self.state_size).tolist()
        return _model.OurModel(shape, self.action_size, self.dueling)

    def _new_optimizer(self) -> keras.Optimizer:
        return _model.new_optimizer()

    @property
    def _model_settings(self) -> tuple[Any, ...]:
        return *super()._model_settings, self.dueling

    @property
    def _current_rule(self) -> UpdateSpec:
        return self._rule(self.batch_size, "double" if self.ddqn else "online")

    @property
    def _used_memory(self) -> TransitionMemory:
        memory = self._ready(self.MEMORY if self.USE_PER else self.memory)
        memory.env = self._env
        return memory

    def _first_state(self) -> Any:
        return self.reset() if self._variant == 6 else np.reshape(self.env.reset(), (1, -1))

    def _next_state(self, action: Any) -> tuple[Any, Any, Any]:
        state, reward, done, _ = (self if self._variant == 6 else self.env).step(action)
        return state if self._variant == 6 else np.reshape(state, (1, -1)), reward, done

    def _learn(self) -> None:
        if memory := self._used_memory:
            self._drop_in_models.update_soon(
                self._current_rule, self._current_hyperparameters, memory
            )

    def _update_target(self) -> None:
        if self.ddqn:
            tau = FRACTION.check("TAU", self.TAU) if self.Soft_Update else 1
            self._drop_in_models.move_targets(tau)

    def _record_score(self, score: Any, episode: int) -> str:
        self.scores.append(score)
        self.episodes.append(episode)
        recent = self.scores[0 if self._variant == 2 else -_AVERAGED_EPISODES :]
        self.average.append(sum(recent) / len(recent))
        return str(self.average[-1])[:5]

    def _plot_next_episode(self, score: Any, *more: Any, **keywords: Any) -> None:
        """For an actor, whose own count of episodes is not the run's."""
        self._plotted += 1
        self.PlotModel(score, self._plotted - 1, *more, **keywords)

    @property
    def _is_first_form(self) -> bool:
        """Whether exploration is that of tutorials 01 to 03, whose `act` takes only the state."""
        return not (self._acts_by_step and self._act_takes_step)

    @functools.cached_property
    def _act_takes_step(self) -> bool:
        second = list(parameters_of(type(self).act).values())[2:3]
        return any(p.name == "decay_step" or p.default is p.empty for p in second)

    @property
    def _decay_rate(self) -> float:
        """The tutorials give a factor near 1, or a rate near 0."""
        decay = self.epsilon_decay
        if isinstance(decay, _DefaultRate) and self._is_first_form:
            decay = _FIRST_TUTORIALS_DECAY
        return min(decay, 1 - decay)

    def _decay_epsilon(self) -> None:
        if self.epsilon > self.epsilon_min:
            self.epsilon *= 1 - self._decay_rate

    def _act_in_own_form(self, state: Any, decay_step: int) -> tuple[int, float]:
        if self._variant < 4 or not self._act_takes_step:
            return self.act(state), self.epsilon
        return self.act(state, decay_step)

    def _end_episode(self, episode: int, score: int, chance: float) -> None:
        line = f"episode: {episode}/{self.EPISODES}, score: {score}, e: {float(chance):.2}"
        if self._variant != 6 or episode % self.REM_STEP == 0:
            self.update_target_model()
        average = self.PlotModel(score, episode)
        print(line if self._variant == 1 else f"{line}, average: {average}")

    @property
    def _saved_name(self) -> str:
        return {1: "cartpole-dqn.h5", 2: "cartpole-ddqn.h5"}.get(self._variant, self.Model_name)

    @property
    def _env_label(self) -> str:
        return re.sub(r'[\\/:*?"<>|]', "_", str(self.env_name))

    @property
    def _picture_name(self) -> str:
        marks = {
            "_soft": self.Soft_Update,
            "_Dueling": self.dueling,
            "_Greedy": self.epsilon_greedy,
            "_PER": self.USE_PER,
        }
        ending = "".join(mark for mark, is_on in marks.items() if is_on)
        ending += "_CNN" * (self._variant == 6)
        return f"{'DDQN' if self.ddqn else 'DQN'}_{self._env_label}{ending}.png"


def redirect_files(agent: DQNAgent, folder: Path) -> None:
    """Have its saves and plots go to a folder, as a sweep's trials would all use the same names."""
    agent._redirected_to = folder
