"""Writes the block that one GPU runs as StableHLO, and beside it the same block as a plain loop.

It needs no GPU. `time_in_jax.py` then runs the files where there is a GPU but no TensorFlow for it.
"""

import argparse
import dataclasses
from pathlib import Path

import keras
import tensorflow as tf

import keras_rl_parallel as krp
from keras_rl_parallel.agents.agent import run_of
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces
from keras_rl_parallel.learner import devices

CHOICES = DiscreteActions((6,), (0,))
ROBOT = Spaces(ArraySpec((32,), "float32"), BoxActions((-1,) * 6, (1,) * 6, (6,)))
FRAMES = Spaces(ArraySpec((4, 84, 84), "uint8", is_pixels=True), CHOICES)
WINDOW = Spaces(ArraySpec((16, 8), "float32"), CHOICES)


def recurrent() -> keras.Model:
    return keras.Sequential([keras.Input((16, 8)), keras.layers.LSTM(64), keras.layers.Dense(6)])


WORKLOADS = {
    "cartpole": (krp.D3QN, "CartPole-v1", {}),
    "td3": (krp.TD3, ROBOT, {}),
    "sac": (krp.SAC, ROBOT, {}),
    "frames": (krp.D3QN, FRAMES, {}),
    "ppo": (krp.PPO, ROBOT, {}),
    "memory": (krp.D3QN, "CartPole-v1", {"recurrent": "lstm"}),
    "lstm": (krp.D3QN, WINDOW, {"model": recurrent}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    cpu = tf.config.list_logical_devices("CPU")[0].name
    devices.gpu_names = lambda: (cpu,)  # The learner then builds what it would for a GPU.
    for name, (algorithm, env, settings) in WORKLOADS.items():
        learner = run_of(algorithm(env, devices=[0], seed=0, **settings)).prepare_learner()
        block = learner.block_graph((learner.block_capacity, learner.batch_size))
        plain = dataclasses.replace(block.execution, is_on_gpu=False)
        for form, graph in {
            "ours": block,
            "plain": dataclasses.replace(block, execution=plain),
        }.items():
            share = tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), block.specs)
            function = tf.function(graph.fused, jit_compile=True, autograph=False)
            text = function.experimental_get_compiler_ir(share)(stage="stablehlo")
            text = text.replace("mhlo.copy", "stablehlo.convert")  # JAX reads only the latter.
            (folder / f"{name}-{form}-{learner.block_capacity}.mlir").write_text(text)


if __name__ == "__main__":
    main()
