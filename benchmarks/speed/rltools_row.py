"""One row: RLtools's SAC on a workload, with no evaluation. Its first row compiles it."""

import gymnasium
import rltools

from benchmarks.common import rows, workloads

STEPS_IN_A_ROUND = 100


def make_env() -> gymnasium.Env:
    env = gymnasium.wrappers.RescaleAction(workloads.make_env(work.env), -1, 1)
    env.reset(seed=given["seed"])
    return env


def run_round() -> None:
    for _ in range(STEPS_IN_A_ROUND):
        assert not state.step()


given = rows.inputs()
work = workloads.WORKLOADS[given["workload"]]
state = rltools.SAC(
    make_env,
    enable_evaluation=False,
    interface_name=given["workload"],
    ACTOR_BATCH_SIZE=work.batch_size,
    CRITIC_BATCH_SIZE=work.batch_size,
    ACTOR_HIDDEN_DIM=work.hidden[0],
    CRITIC_HIDDEN_DIM=work.hidden[0],
    N_WARMUP_STEPS=work.warmup_steps,
    REPLAY_BUFFER_CAP=work.buffer_size,
    STEP_LIMIT=10**7,
    OPTIMIZER_ALPHA=workloads.LEARNING_RATE,
).State(given["seed"])
rounds = rows.calls_per_second(run_round, given["seconds"])
rows.report({"steps_per_second": round(rounds * STEPS_IN_A_ROUND, 1)})
