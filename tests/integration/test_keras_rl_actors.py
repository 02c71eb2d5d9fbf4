"""The keras-rl drop-in classes with actor processes."""

import json
from pathlib import Path

import pytest
import toy_envs
from keras_rl_agents import ddpg, dqn

import keras_rl_parallel as krp
from keras_rl_parallel.compat.rl import callbacks, policy, random


def test_fit_with_actors_learns_tells_callbacks_and_resumes():
    def train(steps):
        annealed = policy.LinearAnnealedPolicy(policy.EpsGreedyQPolicy(), "eps", 1, 0, 0, 300)
        agent = dqn(policy=annealed, gamma=0.1, train_interval=2, target_model_update=50)
        told = [callbacks.FileLogger("log.json"), callbacks.ModelIntervalCheckpoint("w.h5f", 200)]
        options = {"actors": 2, "run_dir": "run", "resume": True, "verbose": 0}
        return agent, agent.fit(toy_envs.Match(), steps, callbacks=told, **options)

    agent, history = train(500)
    assert (history.run.steps, history.run.updates, agent.step) == (500, 247, 500)
    assert history.history["episode_reward"][-10:] == [5] * 10  # No actor took 300 steps itself.
    assert json.loads(Path("log.json").read_text())["nb_steps"] == history.history["nb_steps"]
    assert Path("w.h5f").is_file() and history.run.restarts == 0
    agent.load_weights("run/best.keras")
    assert agent.test(toy_envs.Match(), 2, verbose=0).history["episode_reward"] == [5, 5]
    agent, resumed = train(600)
    assert (resumed.run.updates, agent.memory.nb_entries) == (297, 600)
    assert resumed.history["nb_steps"][:50] == history.history["nb_steps"][:50]


def test_ddpg_with_actors_keeps_both_networks_in_its_best_model():
    def new():
        noise = random.OrnsteinUhlenbeckProcess(0.15)
        warmups = {"nb_steps_warmup_critic": 5, "nb_steps_warmup_actor": 10}
        return ddpg("adam", inputs=3, random_process=noise, **warmups)

    agent, other = new(), new()
    before = [model.get_weights()[0] for model in (agent.actor, agent.critic)]
    history = agent.fit("Pendulum-v1", 40, actors=1, run_dir="run", verbose=0)
    assert history.run.updates == 34
    other.load_weights("run/best.keras")
    for name, earlier in zip(("actor", "critic"), before, strict=True):
        ours, theirs = (getattr(each, name).get_weights()[0] for each in (agent, other))
        assert (ours != earlier).all() and (ours == theirs).all()
    with pytest.raises(krp.RunError, match="load_weights"):
        krp.load("run/best.keras")


def test_step_hooks_get_every_step_of_the_actors_episode_by_episode():
    class Told(callbacks.Callback):
        def on_episode_begin(self, episode, logs):
            self.rewards = []

        def on_step_end(self, step, logs):
            assert step == len(self.rewards) and len(logs["metrics"]) == 3
            self.rewards.append(logs["reward"])
            actions.append(logs["action"])

        def on_episode_end(self, episode, logs):
            totals.append(sum(self.rewards))

    actions, totals = [], []
    history = dqn().fit(toy_envs.Match(), 63, actors=2, callbacks=[Told()], run_dir=None, verbose=0)
    assert totals == history.history["episode_reward"] and len(actions) == 63
