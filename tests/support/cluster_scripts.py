"""Runs a user's script on a lab's head. Nothing that is sent to nodes may import this."""

import json
import textwrap
from pathlib import Path


class User:
    """A script that runs on the head, and says what it sees with `tell`."""

    HEADER = """
        import collections, functools, os, sys, time, warnings
        from pathlib import Path
        import gymnasium, toy_envs
        import keras_rl_parallel as krp
        from cluster_users import SMALL, located, tell

        warned = []
        warnings.showwarning = lambda message, *_: (warned.append(str(message)), print(message))

        class Nodes(krp.callbacks.Callback):
            def __init__(self):
                self.episodes, self.keras = collections.Counter(), set()

            def on_episode_end(self, episode, logs):
                self.episodes[logs["info"]["node"]] += 1
                self.keras.add(logs["info"]["keras"])
    """

    def __init__(self, lab, script, **options):
        Path("user.py").write_text(textwrap.dedent(self.HEADER) + textwrap.dedent(script))
        self.process = lab.start("user.py", **options)

    def next(self):
        for line in self.process.stdout:
            print(line, end="")
            if line.startswith("told "):
                return json.loads(line[5:])
        raise AssertionError(f"The script ended with {self.process.wait()}")

    def last(self, code=0):
        facts = self.next()
        print(self.process.communicate()[0])
        assert self.process.returncode == code
        return facts
