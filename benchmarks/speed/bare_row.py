"""One row: a workload's learner alone, on one block that stays in memory."""

import math

from benchmarks.common import rows, workloads
from benchmarks.speed.agent import agent_for
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.doctor.timing import seconds_per_update

SECONDS = 3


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


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
agent = agent_for(work, given["seed"], **given.get("settings", {}))
seconds = seconds_per_update(agent, SECONDS)
learner = run_of(agent).learner
samples_per_step = work.batch_size * work.updates_per_step
flops_per_sample = 2 * multiplications(work.algorithm, learner.update.trained)
rows.report(
    {
        "steps_per_second": round(1 / seconds / work.updates_per_step, 1),
        "flops_per_step": samples_per_step * flops_per_sample,
    }
)
