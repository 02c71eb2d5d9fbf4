"""One row of speed.py: a workload's compiled loop alone, on one block that stays in memory."""

import time

import rows
import workloads
from speed_agent import agent_for

from keras_rl_parallel.agents.timing import made_up_sample
from keras_rl_parallel.learner.runtime import tf

SECONDS = 5
SIDE = 1024


def calls_per_second(call, seconds: float) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        call()
        calls += 1
    return calls / (time.perf_counter() - started)


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
agent = agent_for(work, given["seed"])
learner, _ = agent._prepare()
feed = learner.new_feed()
feed.put(made_up_sample(agent, learner))
block = next(feed.iterator)
feed.close()
with learner.tracing():
    blocks = calls_per_second(lambda: learner._compiled_block(block).weights.numpy(), SECONDS)
matrix = tf.ones((SIDE, SIDE))
products = calls_per_second(lambda: tf.matmul(matrix, matrix).numpy(), 1)
rows.report(
    {
        "steps_per_second": round(blocks * learner.block_capacity / work.updates_per_step, 1),
        "threads": tf.config.threading.get_intra_op_parallelism_threads(),
        "matrix_gigaflops": round(products * 2 * SIDE**3 / 1e9, 1),
    }
)
