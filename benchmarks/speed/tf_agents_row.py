"""One row: TF-Agents' DQN, with its driver and a round of updates each in one graph."""

import importlib
import os
import time

import numpy as np

from benchmarks.common import rows, workloads

os.environ |= {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
tf = importlib.import_module("tensorflow")
tfa = importlib.import_module("tf_agents")
given, work = rows.inputs(), workloads.SMALL


class Adapted(tfa.environments.py_environment.PyEnvironment):
    """Its own adapter is for the old Gym API."""

    def __init__(self) -> None:
        super().__init__(handle_auto_reset=True)
        self._env = workloads.make_env(work.env)

    def observation_spec(self):
        return tfa.specs.ArraySpec(self._env.observation_space.shape, np.float32)

    def action_spec(self):
        return tfa.specs.BoundedArraySpec((), np.int32, 0, self._env.action_space.n - 1)

    def _reset(self):
        return tfa.trajectories.restart(self._env.reset()[0])

    def _step(self, action):
        observation, reward, terminated, truncated, _ = self._env.step(int(action))
        kind = "termination" if terminated else "truncation" if truncated else "transition"
        return getattr(tfa.trajectories, kind)(observation, reward)


copies = [Adapted() for _ in range(given["envs"])]
env = tfa.environments.TFPyEnvironment(tfa.environments.BatchedPyEnvironment(copies, False))
agent = tfa.agents.DqnAgent(
    env.time_step_spec(),
    env.action_spec(),
    tfa.networks.q_network.QNetwork(
        env.observation_spec(), env.action_spec(), None, None, None, work.hidden
    ),
    tf.keras.optimizers.legacy.Adam(workloads.LEARNING_RATE),
    target_update_period=workloads.TARGET_INTERVAL_UPDATES,
    gamma=0.99,
)
agent.initialize()
replay = tfa.replay_buffers.tf_uniform_replay_buffer.TFUniformReplayBuffer(
    agent.collect_data_spec, env.batch_size, work.buffer_size // env.batch_size
)
steps, updates = given["steps_per_round"], int(given["steps_per_round"] * work.updates_per_step)
driver = tfa.drivers.dynamic_step_driver.DynamicStepDriver(
    env, agent.collect_policy, [replay.add_batch], num_steps=steps
)
collect = tf.function(driver.run)
train = tf.function(lambda batch: agent.train(batch).loss, jit_compile=True)


@tf.function
def learn():
    block, _ = replay.get_next(updates * work.batch_size, num_steps=2)
    for update in tf.range(updates):
        rows_of_batch = update * work.batch_size + tf.range(work.batch_size)
        train(tf.nest.map_structure(lambda x, chosen=rows_of_batch: tf.gather(x, chosen), block))


for _ in range(2):
    collect(), learn()
rounds, started = 0, time.time()
while time.time() - started < given["seconds"]:
    collect(), learn()
    rounds += 1
rows.report({"steps_per_second": round(rounds * steps / (time.time() - started), 1)})
