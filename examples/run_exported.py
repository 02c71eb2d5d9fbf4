"""Plays CartPole with an exported policy. It needs neither TensorFlow nor this package.

krp export runs/cartpole policy.tflite         # Where you trained. Or policy.onnx.
pip install ai-edge-litert gymnasium           # On the board. Or onnxruntime.
python run_exported.py policy.tflite
"""

import sys
from collections.abc import Callable

import gymnasium
import numpy as np


def load_policy(path: str) -> Callable[[np.ndarray], np.ndarray]:
    """From a batch of observations, as float32, to their Q-values, or to PPO's logits."""
    if path.endswith(".onnx"):
        import onnxruntime

        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda batch: session.run(None, {"observation": batch})[0]
    from ai_edge_litert.interpreter import Interpreter

    run = Interpreter(path).get_signature_runner()
    return lambda batch: next(iter(run(observation=batch).values()))


policy = load_policy(sys.argv[1])
env = gymnasium.make("CartPole-v1")
observation, _ = env.reset(seed=0)
total, is_over = 0.0, False
while not is_over:
    action = int(policy(observation[None].astype(np.float32)).argmax())
    observation, reward, terminated, truncated, _ = env.step(action)
    total, is_over = total + reward, terminated or truncated
print(f"Return: {total}")
