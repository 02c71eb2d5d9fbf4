"""How an update scales from the CPU to 1, 2, 4, ... GPUs, at a fixed batch and at a growing one.

With no GPU it splits the CPU into logical devices, which shows only that the run works.
"""

import argparse

import tensorflow as tf

import keras_rl_parallel as krp
from benchmarks.common.rows import print_table
from benchmarks.common.update_time import seconds_per_update
from keras_rl_parallel.envs.actions import BoxActions, DiscreteActions
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.envs.spaces import Spaces

ROBOT = Spaces(ArraySpec((32,), "float32"), BoxActions((-1,) * 6, (1,) * 6, (6,)))
FRAMES = Spaces(ArraySpec((4, 84, 84), "uint8", is_pixels=True), DiscreteActions((6,), (0,)))
WORKLOADS = {
    "TD3, 256-256": (krp.TD3, ROBOT, 256, {"hidden": (256, 256)}),
    "SAC, 1024-1024": (krp.SAC, ROBOT, 1024, {"hidden": (1024, 1024)}),
    "D3QN on frames": (krp.D3QN, FRAMES, 128, {}),
}


def device_sets() -> list[list[str]]:
    has_gpu = bool(tf.config.list_physical_devices("GPU"))
    if not has_gpu:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
    names = [device.name for device in tf.config.list_logical_devices("GPU" if has_gpu else "CPU")]
    counts = sorted({len(names), *(2**power for power in range(len(names).bit_length()))})
    return [*[["CPU:0"]] * has_gpu, *(names[:count] for count in counts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixed-precision", action="store_true")
    mixed, sets, lines = parser.parse_args().mixed_precision, device_sets(), []
    for name, (algorithm, spaces, batch, settings) in WORKLOADS.items():
        baseline = None
        for devices in sets:
            for size in sorted({batch + -batch % len(devices), batch * len(devices)}):
                strategy = tf.distribute.MirroredStrategy(devices)
                agent = algorithm(
                    spaces, strategy=strategy, batch_size=size, mixed_precision=mixed, **settings
                )
                rate = size / seconds_per_update(agent, seconds=3)
                baseline = baseline or rate
                place = f"{len(devices)} x {'GPU' if 'GPU' in devices[0] else 'CPU'}"
                lines.append([name, place, str(size), f"{rate:,.0f}", f"{rate / baseline:.2f}x"])
    print_table(["Workload", "Devices", "Batch", "Samples a second", "Against one CPU"], lines)


if __name__ == "__main__":
    main()
