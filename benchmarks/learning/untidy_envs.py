"""Envs in their own raw units, each with a hand-written controller to measure learning against.

`Maintenance` and `Ferry` are held out: no default was chosen by its results on them.
"""

import math

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

NO_READING = -9999.0


class Greenhouse(gym.Env):
    """Heat in watts to hold a setpoint in kelvin, at a cost in millions.

    The clock is a Unix time, and the thermometer outside sometimes sends -9999.
    """

    observation_space = Dict(
        clock=Box(0, 2**62, (1,), np.int64),
        sensors=Box(-np.inf, np.inf, (5,), np.float64),
    )
    action_space = Box(0, 6000, (1,))

    def observe(self):
        outside = NO_READING if self.np_random.random() < 0.03 else self.outside
        pressure = 101_325 + self.np_random.normal(0, 40)
        sensors = np.array([self.air, self.pipe, outside, self.setpoint, pressure])
        return {"clock": np.array([self.start + 600 * self.t]), "sensors": sensors}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        rng, self.t = self.np_random, 0
        self.start = 1_800_000_000 + int(rng.integers(86_400))
        self.air = self.pipe = rng.uniform(285, 297)
        self.outside, self.setpoint = rng.uniform(272, 286), rng.uniform(289, 295)
        return self.observe(), {}

    def step(self, action):
        watts = float(action[0])
        flow = 0.15 * (self.pipe - self.air)
        self.pipe += watts / 1000 - 2 * flow
        self.air += flow - 0.08 * (self.air - self.outside)
        self.outside += self.np_random.normal(0, 0.2)
        self.t += 1
        cost = 2e-5 * abs(self.air - self.setpoint) + 1e-9 * watts
        return self.observe(), -cost, False, self.t >= 96, {}


def greenhouse_controller(observation):
    air, pipe, outside, setpoint, _ = observation["sensors"]
    loss = 0.08 * (setpoint - (279 if outside == NO_READING else outside))
    wanted = air + (loss + 0.4 * (setpoint - air)) / 0.15
    return np.clip([2000 * loss + 700 * (wanted - pipe)], 0, 6000)


class Courier(gym.Env):
    """Fetch a parcel and deliver it, on a 7 by 7 floor measured in mm.

    Only the delivery pays, and the scale reads 0 g until a parcel has been found.
    """

    observation_space = Box(0, 60_000, (3,), np.int32)
    action_space = Discrete(4)
    MOVES = ((1, 0), (-1, 0), (0, 1), (0, -1))
    SHELF, DOCK = (6, 6), (0, 5)

    def observe(self):
        return np.array([40_000 + 800 * self.x, 12_000 + 800 * self.y, self.grams], np.int32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.y = self.np_random.integers(3, size=2).tolist()
        self.grams = self.t = 0
        return self.observe(), {}

    def step(self, action):
        dx, dy = self.MOVES[action]
        self.x, self.y = min(max(self.x + dx, 0), 6), min(max(self.y + dy, 0), 6)
        if (self.x, self.y) == self.SHELF:
            self.grams = 2400
        self.t += 1
        delivered = self.grams > 0 and (self.x, self.y) == self.DOCK
        return self.observe(), 0.002 * delivered, delivered, self.t >= 60, {}


def courier_controller(observation):
    x, y = (observation[:2] - [40_000, 12_000]) // 800
    to_x, to_y = Courier.DOCK if observation[2] else Courier.SHELF
    return int(x > to_x) if x != to_x else 2 + int(y > to_y)


class Trader(gym.Env):
    """Be short, flat or long on a price that drifts back to its fair value.

    The reward is a log return of about 0.0001, less a fee, and is mostly noise.
    """

    observation_space = Box(-np.inf, np.inf, (4,))
    action_space = Discrete(3, start=-1)

    def observe(self):
        volume = self.np_random.lognormal(13, 1)
        return np.array([30_000 * math.exp(self.gap), volume, self.position, 100 - self.t])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.gap, self.position, self.t = self.np_random.normal(0, 5e-4), 0, 0
        return self.observe(), {}

    def step(self, action):
        move = -0.1 * self.gap + self.np_random.normal(0, 2e-4)
        reward = action * move - 2e-5 * abs(action - self.position)
        self.gap, self.position, self.t = self.gap + move, action, self.t + 1
        return self.observe(), reward, self.t >= 100, False, {}


def trader_controller(observation):
    gap = math.log(observation[0] / 30_000)
    return int(observation[2]) if abs(gap) < 1e-4 else -int(np.sign(gap))


class Maintenance(gym.Env):
    """Each shift, run a press fast, run it slowly, or service it. A breakdown is rare and dear."""

    observation_space = Box(-np.inf, np.inf, (5,), np.float64)
    action_space = Discrete(3)

    def observe(self):
        noise = self.np_random.normal(size=3)
        vibration = 2e-6 * (1 + 3 * self.wear + 0.15 * noise[0])
        oil = 330 + 25 * self.wear + 3 * noise[1]
        return np.array([vibration, oil, 400 + 4 * noise[2], self.hours, self.price])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        rng, self.t = self.np_random, 0
        self.wear, self.hours = rng.uniform(0, 0.5), rng.uniform(2e4, 9e4)
        self.price = rng.uniform(9000, 11_000)
        return self.observe(), {}

    def step(self, action):
        self.t, self.hours = self.t + 1, self.hours + 8
        if action == 2:
            reward, self.wear = -15_000.0, 0.0
        else:
            reward = self.price * (1.0, 0.5)[action]
            self.wear += self.np_random.exponential((0.04, 0.015)[action])
            if self.np_random.random() < 0.3 * self.wear**4:
                reward, self.wear = -250_000.0, 0.0
        return self.observe(), reward, False, self.t >= 90, {}


def maintenance_controller(observation):
    return 2 if observation[0] > 4.4e-6 else 0


class Ferry(gym.Env):
    """Steer along a channel against a current, in map metres and degrees. Grounding ends it."""

    observation_space = Box(-np.inf, np.inf, (5,), np.float64)
    action_space = Box(-35, 35, (1,))

    def observe(self):
        north, east = 6_650_000 + self.offset, 598_000 + self.along
        return np.array([north, east, 90 - self.heading, self.turn_rate / 3600, self.current])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        rng, self.t, self.along, self.turn_rate = self.np_random, 0, 0.0, 0.0
        self.offset, self.heading = rng.uniform(-60, 60), rng.uniform(-15, 15)
        self.current = rng.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.turn_rate += 0.2 * (0.1 * float(action[0]) - self.turn_rate)
        self.heading += self.turn_rate
        angle = math.radians(self.heading)
        self.offset += 12 * math.sin(angle) + 2 * self.current
        self.along += 12 * math.cos(angle)
        self.t += 1
        aground = abs(self.offset) > 150
        reward = -500_000.0 if aground else 3000 - 30 * abs(self.offset)
        return self.observe(), reward, aground, self.t >= 150, {}


def ferry_controller(observation):
    north, _, course, turn_rate, current = observation
    wanted = np.clip(-0.5 * (north - 6_650_000), -30, 30) - 9.6 * current
    return np.clip([3 * (wanted - (90 - course)) - 15 * 3600 * turn_rate], -35, 35)
