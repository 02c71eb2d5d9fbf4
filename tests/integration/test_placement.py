"""What TensorFlow logs of where each op runs, and what it leaves behind when it aborts."""

import re

from helpers import run_python, write

SCRIPT = """
    import numpy as np, sys, tensorflow as tf, toy_envs
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)
    import keras
    from keras_rl_parallel.learner import devices, feed
    from keras_rl_parallel.learner.graph import block

    # CPU:0 is where TensorFlow puts what nobody places, as GPU 0 is on a machine that has one.
    devices.HOST = feed.HOST = block.HOST = "/device:CPU:2"
    devices.gpu_names = lambda: ("/device:CPU:0", "/device:CPU:1")
    import keras_rl_parallel as krp
    from keras_rl_parallel.compat import keon

    def own():
        return keras.Sequential([keras.layers.Dense(4), keras.layers.Dense(2)])

    tf.debugging.set_log_device_placement(True)
    for place in ([1], "cpu"):
        for kind, env, settings in [
            (krp.D3QN, toy_envs.Match, {"model": own}), (krp.SAC, toy_envs.Aim, {"hidden": [4]})
        ]:
            agent = kind(env, devices=place, batch_size=4, warmup_steps=10, **settings)
            history = agent.fit(40, actors=0, verbose=0, eval_episodes=1)
            agent.predict([1, 0]), agent.q_values([1, 0]), agent.save("agent.h5")
            krp.load("agent.h5", devices=place).predict([1, 0])
            krp.load(history.run_dir, env, devices=place).fit(10, actors=0, verbose=0)
            print("model on", agent.model.weights[0].value.device)
        agent = keon.DQNAgent(2, 2, variant="ddqn", devices=place)
        agent.epsilon = 0
        agent.memorize(np.ones((1, 2)), agent.act(np.ones((1, 2))), 1.0, np.ones((1, 2)), True)
        agent.replay(1), agent.update_target_model()
        agent.save("drop_in.h5"), agent.load("drop_in.h5")
"""


def test_nothing_runs_on_a_device_that_was_not_chosen(monkeypatch):
    write("user.py", SCRIPT)
    done = run_python("-c", "import os; os.environ['TF_CPP_MIN_LOG_LEVEL'] = '0'; import user")
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.findall(r"model on .*CPU:(\d)", done.stdout) == ["1", "1", "2", "2"]
    executed = re.findall(r"Executing op (\w+) in device \S*CPU:(\d)", done.stderr)
    assert {device for _, device in executed} >= {"1", "2"}
    assert [op for op, device in executed if device == "0"] == []


def test_the_reason_for_an_abort_is_shown_though_the_noise_is_not():
    code = (
        "import os, sys; from keras_rl_parallel.common.backend import suppressed_stderr\n"
        "with suppressed_stderr(): os.write(2, b'noise')\n"
        "with suppressed_stderr(): os.write(2, b'needs AVX'); os._exit(134)"
    )
    assert run_python("-c", code).stderr == "needs AVX"
