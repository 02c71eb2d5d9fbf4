"""What the scripts of the cluster tests share. Nodes import it too, so it must stay light."""

import functools
import json
import platform
import sys

import gymnasium

SMALL = {"gamma": 0.3, "hidden": (16,), "batch_size": 16, "warmup_steps": 20, "learning_rate": 1e-2}


class Located(gymnasium.Wrapper):
    def step(self, action):
        *results, info = self.env.step(action)
        return *results, info | {"node": platform.node(), "keras": "keras" in sys.modules}


def located(make, *arguments):
    return functools.partial(_located, make, arguments)


def _located(make, arguments):
    return Located(make(*arguments))


def tell(**facts):
    print("told", json.dumps(facts), flush=True)
