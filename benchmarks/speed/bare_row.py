"""One row: the learner alone, on one block that stays in memory, for several agents."""

import math
import os

from benchmarks.common import rows, workloads
from benchmarks.common.update_time import seconds_per_update
from benchmarks.speed.agent import agent_for, default_agent
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.learner.threads import VARIABLE

SECONDS = 1.5


def pass_costs(network) -> tuple[int, int]:
    """Multiplications for one sample: to run a network, and to run it and take its gradient."""
    layers = [layer for layer in network.bound.layers if hasattr(layer, "kernel")]
    costs = [math.prod([*layer.kernel.shape, *layer.output.shape[1:-1]]) for layer in layers]
    return sum(costs), 3 * sum(costs) - costs[0]  # The input needs no gradient.


def multiplications(algorithm: str, trained) -> float:
    run, train = pass_costs(trained[0])
    if algorithm == "DQN":
        return run + train
    run_critic, train_critic = pass_costs(trained[1])
    for_critics = run + 2 * run_critic + 2 * train_critic
    if algorithm == "TD3":
        return for_critics + (train + 2 * run_critic) / 2
    return for_critics + train + 4 * run_critic


given, results = rows.inputs(), {}
for name in workloads.DEFAULTS:
    for threads in (1, 2):
        os.environ[VARIABLE] = str(threads)
        seconds = seconds_per_update(default_agent(name, given["seed"]), SECONDS)
        results[f"{name} on {threads}"] = round(1 / seconds, 1)
for name in given["workloads"]:
    work = workloads.WORKLOADS[name]
    seconds = seconds_per_update(agent := agent_for(work, given["seed"]), SECONDS)
    per_sample = 2 * multiplications(work.algorithm, run_of(agent).learner.update.trained)
    results[f"{name} flops a step"] = per_sample * work.batch_size * work.updates_per_step
    results[f"{name} GFLOP/s"] = round(per_sample * work.batch_size / seconds / 1e9, 1)
rows.report(results)
