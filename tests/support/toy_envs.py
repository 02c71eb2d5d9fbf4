"""Small envs with known answers. Actors import this module, so it must stay light."""

import os
import random
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Toy(gymnasium.Env):
    """Reward 1 at each step, and terminated after `length` of them."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length
        self.t = 0

    def observe(self):
        return np.array([self.t / 10, 1], np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.reward(action)
        self.t += 1
        return self.observe(), reward, self.t == self.length, False, self.info()


class Match(Toy):
    """Reward 1 for naming the cue that is shown. The best return is the episode's length."""

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return np.eye(2, dtype=np.float32)[self.cue]

    def reward(self, action):
        return float(action == self.cue)


class Jittery(Match):
    """Sleeps at random, and draws from the global generators too."""

    def reward(self, action):
        time.sleep(random.SystemRandom().expovariate(1 / 0.0003))
        return super().reward(action) + 0.01 * random.random() + 0.01 * np.random.randn()


class Sleepy(Match):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def reward(self, action):
        time.sleep(self.seconds)
        return super().reward(action)


class Endless(Toy):
    """Always the same observation. Only a time limit ends it."""

    def __init__(self):
        super().__init__(length=None)

    def observe(self):
        return np.ones(2, np.float32)


class GlobalDice(Toy):
    """Ignores its seed."""

    def reward(self, action):
        return random.random() + np.random.random()


class Faulty(Match):
    """Runs `fault(env)` in place of its `at`-th step."""

    def __init__(self, fault, at=7):
        super().__init__()
        self.fault, self.left = fault, at

    def step(self, action):
        self.left -= 1
        return super().step(action) if self.left else self.fault(self)


class FaultyOnce(Faulty):
    """Of all copies that share `flag`, only the first to get there fails."""

    def __init__(self, flag, fault, at=7):
        super().__init__(lambda env: fault(env) if is_first(flag) else env.step(0), at)


def is_first(flag):
    try:
        Path(flag).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Reporter(Match):
    """Tells in its `info` where and how it runs."""

    def __init__(self, index):
        super().__init__()
        self.index = index

    def info(self):
        return {
            "index": self.index,
            "pid": os.getpid(),
            "heavy_modules": [name for name in ("tensorflow", "keras") if name in sys.modules],
            "environ": {k: os.environ.get(k) for k in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")},
        }


class Exclusive(Match):
    """Cannot be made while another copy with its lock file is alive, in any process."""

    def __init__(self, lock):
        super().__init__()
        self.lock = Path(lock)
        self.lock.touch(exist_ok=False)

    def close(self):
        self.lock.unlink()


class OldStyle:
    """The old Gym API, with no base class. Cut by a time limit after 3 steps."""

    observation_space = Toy.observation_space
    action_space = Toy.action_space
    seeded_with = None

    def seed(self, seed):
        self.seeded_with = seed

    def reset(self):
        self.t = 0
        return [0.0, 1.0]

    def step(self, action):
        self.t += 1
        done = self.t == 3
        return [self.t, 1.0], action, done, {"TimeLimit.truncated": True} if done else {}


class Aim(Toy):
    """Pays for an action near a mark that the cue picks. The bounds differ by element."""

    action_space = spaces.Box(np.float32([0, -100]), np.float32([1, 300]))
    marks = np.array([[0.8, -20], [0.2, 220]])

    def observe(self):
        self.cue = int(self.np_random.integers(2))
        return np.eye(2, dtype=np.float32)[self.cue]

    def reward(self, action):
        self.action = action
        return -float(np.square((action - self.marks[self.cue]) / [0.5, 200]).sum())

    def info(self):
        return {"action": self.action}


class Sampled(Toy):
    """Shows samples of any space, and takes any action."""

    def __init__(self, observation_space, action_space=Toy.action_space):
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space

    def observe(self):
        return self.observation_space.sample()

    def reward(self, action):
        return self.np_random.random()


class Recall(Toy):
    """`Match` with six cues, which no untrained network gets right. Six steps show each once."""

    observation_space = spaces.Box(0, 1, (6,), np.float32)
    action_space = spaces.Discrete(6)

    def __init__(self, pay=1.0, seconds=0.0):
        super().__init__(length=6)
        self.pay, self.seconds = pay, seconds

    def reset(self, *, seed=None, options=None):
        self.hits = 0
        return super().reset(seed=seed)

    def observe(self):
        self.cues = self.cues if self.t else self.np_random.permutation(6)
        return np.eye(6, dtype=np.float32)[self.cues[self.t % 6]]

    def reward(self, action):
        time.sleep(self.seconds)
        self.hits += (is_hit := int(action == self.cues[self.t]))
        return self.pay * is_hit

    def info(self):
        return {"hits": self.hits}


class Claiming(Recall):
    """Cannot be made while a copy with its index is alive, and notes which process ran it."""

    def __init__(self, folder, index, **options):
        super().__init__(**options)
        self.lock = Path(folder, f"{index}.lock")
        self.lock.touch(exist_ok=False)
        with Path(folder, "log").open("a") as log:
            log.write(f"{os.getppid()} {len(list(Path(folder).glob('*.lock')))}\n")

    def close(self):
        self.lock.unlink()


class Drawn(Match):
    """Its picture is as red as the episode is old."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode=None, length=5):
        super().__init__(length)
        self.render_mode = render_mode
        self.picture = np.zeros((31, 45, 3), np.uint8)

    def render(self):
        self.picture[..., 0] = 40 * self.t % 256
        return self.picture if self.render_mode == "rgb_array" else None


class Fading(Match):
    """Each evaluation scores less than the one before, so the first weights are the best."""

    episodes = 0

    def reward(self, action):
        self.episodes += self.t == 0
        return -self.episodes


class Masked(Match):
    """Action 2 and the one that is not the cue are forbidden. Every step pays 1."""

    action_space = spaces.Discrete(3)

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def reward(self, action):
        assert action == self.cue
        return 1.0

    def info(self):
        return {"action_mask": np.eye(3, dtype=np.int8)[self.cue] * (self.t < self.length)}


class Distant(Match):
    """The cue is a small change in a large number, and the first element drifts."""

    steps = 0

    def observe(self):
        self.steps += 1
        return np.float32([self.steps / 1e4, 5000 + 0.1 * super().observe()[1]])


class Hill(Toy):
    """Its episodes pay more up to number 20, and then less."""

    episode = -1

    def reset(self, **options):
        self.episode += 1
        return super().reset(**options)

    def reward(self, action):
        return -abs(self.episode - 20)


SLOPE_STATES = np.array([[x, 0.3, 0.5] for x in np.linspace(-0.9, 0.9, 10)])


class Slope(Toy):
    """Pays for an action that follows the first element. Its units are the arguments'."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, scale=1.0, shift=0.0, pay=1.0, is_continuous=False):
        super().__init__(length=10)
        self.scale, self.shift, self.pay = np.array(scale), np.array(shift), pay
        self.action_space = spaces.Box(-1, 1, (1,)) if is_continuous else spaces.Discrete(2)

    def observe(self):
        self.state = np.array([*self.np_random.uniform(-1, 1, 2), 0.5])
        return self.state * self.scale + self.shift

    def reward(self, action):
        if isinstance(self.action_space, spaces.Box):
            return self.pay * (1 - abs(float(action[0]) - self.state[0]))
        return self.pay * float(action == (self.state[0] > 0))


class Clock(Toy):
    """Pays for telling the first five seconds from the next five. Float32 cannot."""

    START = 1_800_000_000

    def __init__(self, dtype=np.int64):
        super().__init__()
        self.observation_space = spaces.Box(0, 2**62, (1,), dtype)

    def observe(self):
        self.second = int(self.np_random.integers(10))
        return np.array([self.START + self.second], self.observation_space.dtype)

    def reward(self, action):
        return float(action == (self.second >= 5))


class LateFlag(Match):
    """A third element is 0 at first. Later it is sometimes a million, which swaps the answers."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    steps = 0

    def observe(self):
        self.steps += 1
        self.is_swapped = self.steps > 400 and self.np_random.random() < 0.3
        return np.float32([*super().observe(), 1e6 * self.is_swapped])

    def reward(self, action):
        return float(action == self.cue ^ self.is_swapped)


class Gamble(Match):
    """The cue's action pays 100 one time in five, and the other a sure 5."""

    def __init__(self):
        super().__init__(length=1)

    def reward(self, action):
        return 100.0 * (self.np_random.random() < 0.2) if action == self.cue else 5.0


class Corridor(gymnasium.Env):
    """Only the far end pays. It has no time limit."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=3, pay=1.0):
        self.observation_space, self.length, self.pay = spaces.Discrete(length + 1), length, pay

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at = max(0, self.at + (1 if action else -1))
        return self.at, self.pay * (self.at == self.length), self.at == self.length, False, {}


class Pay(Toy):
    """One step, in which only the good action is paid."""

    bonus = 0.0

    def __init__(self, pay=1.0, good=1):
        super().__init__(length=1)
        self.pay, self.good = pay, good

    def reward(self, action):
        return self.bonus + self.pay * (action == self.good)


class Rebuilt(Pay, gymnasium.utils.EzPickle):
    """As with Box2D and MuJoCo, a pickled copy is made from the constructor's arguments."""

    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        Pay.__init__(self)
        self.physics = {"gains": np.ones(2)}

    def reward(self, action):
        return self.pay * float(self.physics["gains"].sum())


class OwnDice(Toy):
    def __init__(self, generator):
        super().__init__(length=1)
        self.generator = generator

    def reward(self, action):
        return self.generator.random()


class SharedSimulator(Toy):
    """Pays for each step since the last reset of any copy, so a sound episode's return is 15."""

    def reset(self, **options):
        os.environ["SIMULATOR"] = "0"  # Out of sight, as in a C library.
        return super().reset(**options)

    def reward(self, action):
        os.environ["SIMULATOR"] = str(steps := int(os.environ["SIMULATOR"]) + 1)
        return float(steps)


class MaskedElsewhere(Masked):
    """Gives its mask in the observation, under another key, or by a method."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        if way == "observation":
            parts = {"cue": Toy.observation_space, "action_mask": spaces.MultiBinary(3)}
            self.observation_space = spaces.Dict(parts)
        if way == "method":
            self.action_masks = self.mask

    def mask(self):
        return np.eye(3, dtype=np.int8)[self.cue]

    def observe(self):
        cue = super().observe()
        return {"cue": cue, "action_mask": self.mask()} if self.way == "observation" else cue

    def info(self):
        return {"action_masks": self.mask()} if self.way == "info" else {}


class OutsideSimulator(Toy):
    """`SharedSimulator` with its state in a file, as if behind a port. A step takes 10 ms."""

    def __init__(self, file):
        super().__init__()
        self.file = Path(file)

    def reset(self, **options):
        self.file.write_bytes(b"")
        return super().reset(**options)

    def reward(self, action):
        time.sleep(0.01)
        with self.file.open("ab") as state:
            state.write(b".")
            return float(state.tell())


class OneClient(OutsideSimulator):
    """Making a copy resets the simulator, and only the copy that reset it last may step."""

    def __init__(self, file):
        super().__init__(file)
        self.file.write_bytes(b"")

    def reset(self, **options):
        self.file.with_suffix(".client").write_text(str(os.getpid()))
        return super().reset(**options)

    def reward(self, action):
        assert self.file.with_suffix(".client").read_text() == str(os.getpid())
        return super().reward(action)


class Counting(gymnasium.Env):
    """Its observations count the steps of an episode of five, beside the process's id."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([0, os.getpid()]), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.steps, os.getpid()]), 1.0, self.steps == 5, False, {}


class Levelled(Match):
    """Pays less at each level, so that any model scores best at the first."""

    def __init__(self, level=0, length=5):
        super().__init__(length)
        self.level = level

    def reward(self, action):
        return super().reward(action) - 10 * self.level

    def info(self):
        return {"level": self.level} | ({"hard": {"a,b": True}} if self.level else {})

    def go_up(self, by=1):
        self.level += by
        return self.level

    def pid(self):
        return os.getpid()


def name_the_cue(observation):
    """Perfect on `Match` and `Recall`."""
    return int(observation.argmax())


def hit_the_mark(observation):
    """Perfect on `Aim`."""
    return Aim.marks[observation.argmax()]
