"""An agent as a `PyPolicy` of TF-Agents, which is imported only here."""

import importlib
from typing import Any

import numpy as np

from keras_rl_parallel.agents.predict import AgentPolicy
from keras_rl_parallel.common.backend import load
from keras_rl_parallel.envs.actions import ActionSpec, BoxActions
from keras_rl_parallel.envs.observations import ArraySpec, ObservationSpec
from keras_rl_parallel.envs.spaces import Spaces

_INSTALL = (
    "Its own pins do not fit Keras 3, so install it in two steps:\n"
    '  pip install "tf-keras~={version}.0" "tensorflow-probability==0.25.*" gin-config gym\n'
    "  pip install --no-deps tf-agents==0.19.0"
)


def py_policy(own: AgentPolicy, spaces: Spaces) -> Any:
    version = ".".join(load()["tensorflow"].__version__.split(".")[:2])
    try:
        base, specs, trajectories = (
            importlib.import_module(f"tf_agents.{name}")
            for name in ("policies.py_policy", "specs", "trajectories")
        )
    except ImportError as error:
        raise ImportError(
            f"`as_py_policy` needs TF-Agents ({error}). {_INSTALL.format(version=version)}"
        ) from None

    def act(_: Any, time_step: Any, policy_state: Any, seed: Any = None) -> Any:
        is_first = np.atleast_1d(time_step.is_first())
        own.reset(None if is_first.all() else is_first.nonzero()[0])
        action = np.asarray(own(time_step.observation), spaces.action.dtype)
        return trajectories.PolicyStep(action, policy_state)

    time_step_spec = trajectories.time_step_spec(_observation_spec(specs, spaces.observation))
    policy = type("AgentPolicy", (base.PyPolicy,), {"_action": act})
    return policy(time_step_spec, _action_spec(specs, spaces.action))


def _observation_spec(specs: Any, spec: ObservationSpec) -> Any:
    if isinstance(spec, ArraySpec):
        return specs.ArraySpec(spec.shape, spec.dtype)
    if spec.kind == "OneOf":
        raise ValueError("TF-Agents has no spec for the observations of a OneOf space.")
    parts = [_observation_spec(specs, part) for part in spec.parts]
    return dict(zip(spec.keys, parts, strict=True)) if spec.kind == "Dict" else tuple(parts)


def _action_spec(specs: Any, actions: ActionSpec) -> Any:
    if isinstance(actions, BoxActions):
        bounds: Any = actions.low, actions.high
    else:
        bounds = actions.starts, np.add(actions.starts, actions.counts) - 1
    low, high = (np.reshape(bound, actions.shape).astype(actions.dtype) for bound in bounds)
    return specs.BoundedArraySpec(actions.shape, actions.dtype, low, high, name="action")
