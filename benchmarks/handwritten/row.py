"""One row. Its score is the mean return of 30 fresh episodes, played by the final weights."""

import contextlib
import functools
import sys
import time

import gymnasium
import keras
import numpy as np

import keras_rl_parallel as krp
from benchmarks.common import rows

sys.path.append(str(rows.ROOT / "examples"))
from tutorial_agents import AGENTS

COMPARED_STEPS = 100  # After the replay has its first batch.


class OutOfSteps(Exception):
    pass


class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


class Recorded(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, steps: int) -> None:
        super().__init__(env)
        self.steps, self.times, self.returns, self.total = steps, [], {}, 0.0

    def step(self, action):
        self.times.append(time.perf_counter())
        if len(self.times) > self.steps:
            raise OutOfSteps
        result = super().step(action)
        self.total += result[1]
        if result[2] or result[3]:
            self.returns[len(self.times)], self.total = self.total, 0.0
        return result


def new_env(maker: object, is_slow: bool) -> gymnasium.Env:
    env = gymnasium.make(maker) if isinstance(maker, str) else maker()
    return Slow(env) if is_slow else env


def serial(steps: int, *, is_fast: bool) -> tuple[object, Recorded]:
    keras.utils.set_random_seed(given["seed"])
    agent, env = make_agent(), Recorded(make_env(), steps)
    env.reset(seed=given["seed"])
    with contextlib.suppress(OutOfSteps):
        train(krp.accelerate(agent) if is_fast else agent, env)
    return agent, env


def compared() -> dict[str, float]:
    """A2C learns only at an episode's end, so it gets more steps. The second half is timed."""
    steps = getattr(make_agent(), "batch_size", 5 * COMPARED_STEPS) + COMPARED_STEPS
    found, weights = {}, []
    for name, is_fast in (("plain_seconds", False), ("fast_seconds", True)):
        agent, env = serial(steps, is_fast=is_fast)
        timed = steps // 2 if given["agent"] == "a2c" else COMPARED_STEPS // 2
        found[name] = (env.times[-1] - env.times[-1 - timed]) / timed
        models = [each for each in vars(agent).values() if isinstance(each, keras.Model)]
        weights.append(np.hstack([w.ravel() for model in models for w in model.get_weights()]))
    return found | {"difference": float(np.abs(weights[0] - weights[1]).max())}


def tested(agent: object) -> float:
    """Training returns would favour one loop, as eight leave eight long episodes unfinished."""
    agent.epsilon = agent.epsilon_min = 0
    env, total = new_env(env_maker, is_slow=False), 0.0
    for seed in range(1000, 1030):
        state, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            state, reward, *ends, _ = env.step(agent.act(state))
            total, is_over = total + reward, any(ends)
    return total / 30


def trained(steps: int) -> dict[str, float]:
    """The rate is that of the last three quarters, without start-up."""
    if given["way"] == "serial":
        agent, env = serial(steps, is_fast=True)
        times, returns = dict(enumerate(env.times)), env.returns.items()
    else:

        class Clock(krp.callbacks.Callback):
            def on_progress(self, progress) -> None:
                times.setdefault(progress.step, time.perf_counter())

        keras.utils.set_random_seed(given["seed"])
        agent, times = make_agent(), {}
        options = {"actors": 8, "steps": steps, "callbacks": [Clock()], "verbose": 0}
        history = krp.run_parallel(train, agent, make_env, learner_methods=methods, **options)
        returns = zip(history.history["step"], history.history["episode_return"], strict=True)
    first, last = min(step for step in times if step >= steps / 4), max(times)
    late = [value for step, value in returns if step > 0.75 * steps]
    rate = (last - first) / (times[last] - times[first])
    return {"rate": rate, "score": tested(agent), "late_training_return": float(np.mean(late))}


given = rows.inputs()
make_agent, env_maker, train, methods = AGENTS[given["agent"]]
make_env = functools.partial(new_env, env_maker, given.get("is_slow", False))
rows.report(compared() if given["way"] == "both" else trained(given["steps"]))
