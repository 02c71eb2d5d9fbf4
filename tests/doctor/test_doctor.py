import itertools
import os
from pathlib import Path

import pytest
import tensorflow as tf
from helpers import write

from keras_rl_parallel.cli.main import main
from keras_rl_parallel.doctor import verify
from keras_rl_parallel.doctor.gpus import Hardware, find_gpus, why_unusable
from keras_rl_parallel.envs.observations import ArraySpec
from keras_rl_parallel.learner.replica import Replica

ENVS = """
    import random, time, toy_envs

    class Waiting(toy_envs.Toy):
        def observe(self):
            return [1.8e9 + 1000 * random.random(), 0]

        def reward(self, action):
            time.sleep(0.05)
            return 0

    def broken():
        return toy_envs.Faulty(lambda env: ([0, float("nan")], 0, False, False, {}))
"""


@pytest.fixture
def nvidia_smi(monkeypatch):
    if os.name == "nt":
        pytest.skip("its stand-in is a shell script")

    def install(script):
        write("bin/nvidia-smi", f"#!/bin/sh\n{script}").chmod(0o755)

    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    return install


def test_env_is_checked_and_timed_and_an_unusable_gpu_explained(capsys, nvidia_smi, monkeypatch):
    nvidia_smi("for n in 1 2 3 4 5 6 7 8 9; do echo 'Tesla T4, 550.54'; done")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    write("envs.py", ENVS)
    assert main(["doctor", "envs.py:Waiting", "--hidden=8"]) == 0
    shown = capsys.readouterr().out
    for expected in (
        *("same seed gave two", "Every reward was 0", "dtype=np.float64"),
        *("Tesla T4, driver 550.54", "CUDA_VISIBLE_DEVICES='-1' hides", "on the CPU: "),
        "The env sets that pace",
    ):
        assert expected in shown
    assert int(shown.split("Suggested: --actors ")[1].split()[0]) > 2


def test_broken_contract_fails_the_check(capsys):
    write("envs.py", ENVS)
    assert main(["doctor", "envs.py:broken"]) == 1
    assert "holds nan at element [1]" in capsys.readouterr().err


def test_gpu_with_no_working_driver_is_found_on_the_bus(nvidia_smi):
    nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    for name, kind in [("gpu", "0x030200"), ("its audio", "0x040300")]:
        write(f"pci/{name}/vendor", "0x10de\n")
        write(f"pci/{name}/class", kind)
    hardware = find_gpus(Path("pci"))
    assert hardware.names == ["NVIDIA device gpu"]
    assert "version mismatch" in why_unusable(hardware, is_cuda_build=True)[0]
    assert "CPUs only" in why_unusable(Hardware(["T4"]), is_cuda_build=False)[-1]


def rows_of(shown):
    return [line.strip("| ").split(" | ") for line in shown.splitlines() if line.startswith("| ")][
        1:
    ]


@pytest.mark.slow
def test_verify_compares_three_networks_on_the_cpu_one_gpu_and_all(
    pretend_gpus, capsys, monkeypatch
):
    pretend_gpus(2)
    # A CPU takes minutes over the full-sized frames in the loop that is made for a GPU.
    frames = ArraySpec((10, 10, 2), "uint8", is_pixels=True)
    monkeypatch.setitem(verify._NETWORKS, "convolutional", (frames, None))
    assert main(["doctor", "--verify"]) == 0
    rows = rows_of(capsys.readouterr().out)
    networks, places = ("dense", "convolutional", "recurrent"), ("the CPU", "one GPU", "2 GPUs")
    assert [tuple(row[:2]) for row in rows] == list(itertools.product(networks, places))
    assert all(row[2].endswith("s") and float(row[3]) < 1e-2 and row[4] == "ok" for row in rows)


def test_verify_fails_if_the_replicas_gradients_are_not_summed(pretend_gpus, capsys, monkeypatch):
    pretend_gpus(2)
    monkeypatch.setattr(verify, "_NETWORKS", {"dense": verify._NETWORKS["dense"]})
    first_only = lambda self, value: tf.raw_ops.CrossReplicaSum(  # noqa: E731
        input=value * tf.cast(self.number == 0, tf.float32), group_assignment=[[0, 1]]
    )
    monkeypatch.setattr(Replica, "all_reduce", first_only)
    assert main(["doctor", "--verify"]) == 1
    shown = capsys.readouterr()
    assert [row[4] for row in rows_of(shown.out)] == ["ok", "ok", "FAILED"]
    assert "1 check failed. Please paste" in shown.err
