"""The env that a user's loop gets in an actor."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_rl_parallel.common.randomness import seed_globals
from keras_rl_parallel.envs import changes
from keras_rl_parallel.envs.checked import layers_of, seed_generators_in, takes_seed
from keras_rl_parallel.handwritten.link import ActorLink, Step
from keras_rl_parallel.handwritten.parts import Opaque

_NOTHING = np.zeros(0, np.float32)
_SEEDS_APART = 1_000_003


class CountedEnv(Opaque):
    """The user's env with its own API, whose steps and episodes the run counts."""

    _link: ActorLink
    _raw: Any
    _recipe: Any
    _limit: int | None
    _length: int
    _has_begun: bool
    _is_owned: bool

    def __init__(self, link: ActorLink) -> None:
        setup = link.setup
        raw, recipe, limit, is_owned = setup.env.build(link.index, place=f"actor {setup.actor}")
        vars(self).update(_link=link, _raw=raw, _recipe=recipe, _length=0, _has_begun=False)
        vars(self).update(_limit=setup.max_episode_steps or limit, _is_owned=is_owned)
        if self._limit and not hasattr(self, "_max_episode_steps"):
            vars(self)["_max_episode_steps"] = self._limit

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that the loop can wrap it, as a wrapper checks the class of its env."""
        return type(self._raw)

    def reset(self, *arguments: Any, **options: Any) -> Any:
        link = self._link
        link.end_episode()
        link.pause_if_due()
        changes.apply(self._recipe, link.env_changes)
        link.env_changes = ()
        if options.get("seed") is not None:
            options["seed"] = self._own_seed(options["seed"])
        vars(self)["_length"] = 0
        if self._has_begun:
            return self._raw.reset(*arguments, **options)
        # By now the loop may have seeded the global generators, in every actor alike.
        seed_globals(link.seed)
        vars(self)["_has_begun"] = True
        if takes_seed(self._raw) and options.get("seed") is None:
            options["seed"] = link.seed
        result = self._raw.reset(*arguments, **options)
        seed_generators_in(self._raw, link.seed)
        return result

    def seed(self, seed: int | None = None) -> Any:
        return self._raw.seed(None if seed is None else self._own_seed(seed))

    def step(self, *arguments: Any, **options: Any) -> Any:
        self._link.begin_step()
        result = self._raw.step(*arguments, **options)
        vars(self)["_length"] += 1
        if not isinstance(result, tuple | list) or len(result) < 2 or np.size(result[1]) != 1:
            raise ValueError(
                "Expected `step` to return the observation and then one reward, and after those "
                f"whether the episode has ended. Received: {result!r:.200}"
            )
        observation, reward, *rest = result
        flags, info = (rest[:2], rest[2]) if len(rest) == 3 else (rest[:1], rest[-1:] and rest[-1])
        if flags and self._length == self._limit:
            rest[len(flags) - 1] = flags[-1] = True
            result = observation, reward, *rest
        step = Step(_NOTHING, _NOTHING, float(np.ravel(reward)[0]), _NOTHING, False)
        self._link.store(step, is_last=any(map(np.any, flags)), info=info)
        return result

    def close(self) -> None:
        """The run closes it, unless it is the user's own instance."""

    def close_if_owned(self) -> None:
        if self._is_owned and hasattr(self._raw, "close"):
            self._raw.close()

    def _own_seed(self, seed: int) -> int:
        """Or all actors would play the same episodes."""
        return (int(seed) + _SEEDS_APART * self._link.setup.actor) % 2**32

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_raw" not in vars(self):
            raise AttributeError(name)
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_max_episode_steps" and name in vars(self):
            vars(self).update(_limit=value, _max_episode_steps=value)
        else:
            setattr(self._raw, name, value)


def env_layer(link: ActorLink, depth: int) -> Any:
    """For the loop's `env`, and for an attribute such as `self.game = self.env.unwrapped`."""
    if not link.envs:
        env = CountedEnv(link)
        link.envs = [env, *layers_of(env._raw)]
    return link.envs[min(depth + 1, len(link.envs) - 1) if depth else 0]


def train_on_counted_env(train: Callable[[Any, Any], object], agent: Any, link: ActorLink) -> None:
    env = env_layer(link, 0)
    try:
        train(agent, env)
    finally:
        env.close_if_owned()
