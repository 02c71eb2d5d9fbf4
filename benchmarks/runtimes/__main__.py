"""One action in NumPy, LiteRT and TensorFlow: its time, and what the runtime costs an actor."""

import pickle
import subprocess
import sys

import keras_rl_parallel as krp
from benchmarks.common.rows import print_table
from keras_rl_parallel.actors.programs import ActorModel
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.actions import DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.networks import translation as programs

OBSERVATIONS = {
    "Dense 128-128": ArraySpec((8,), "float32"),
    "Convolutions on four 84x84 frames": ArraySpec((4, 84, 84), "uint8", is_pixels=True),
}
ACTOR = """
import pickle, sys, time, timeit, psutil
policy, observation = pickle.load(sys.stdin.buffer)
started = time.perf_counter()
forward = policy.compile()
forward(observation)
loading = time.perf_counter() - started
seconds = min(timeit.repeat(lambda: forward(observation), number=100, repeat=10)) / 100
print(f"{seconds * 1e6:.0f} {loading:.2f} {psutil.Process().memory_info().rss / 1e6:.0f}")
"""
ONE_THREAD = dict.fromkeys(
    ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"),
    "1",
)

lines = []
for name, spec in OBSERVATIONS.items():
    live = run_of(krp.D3QN(Spaces(spec, DiscreteActions((4,), (0,))))).models.live
    model = live.network, live.model.weights
    for runtime, program in {
        "NumPy": live.program,
        "LiteRT": programs.litert_program(*model),
        "TensorFlow": programs.graph_program(*model),
    }.items():
        given = pickle.dumps(
            (ActorModel(program, live.weights()), programs.probe_observations(spec, 1))
        )
        done = subprocess.run(
            [sys.executable, "-c", ACTOR],
            input=given,
            capture_output=True,
            env=ONE_THREAD,
            check=True,
        )
        lines.append([name, runtime, *done.stdout.decode().split()])
print_table(["Network", "Runtime", "An action, µs", "Loading, s", "Memory, MB"], lines)
