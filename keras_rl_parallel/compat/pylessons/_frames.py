"""Tutorial 06's way of playing from rendered frames."""

from typing import Any

import numpy as np

from keras_rl_parallel.common.arrays import Array

_WHITE = 255


class FromFrames:
    """The methods that variant 6 plays by. A state is `[1, REM_STEP, ROWS, COLS]`, newest first."""

    env: Any
    REM_STEP, ROWS, COLS = 4, 160, 240
    image_memory: Array

    def GetImage(self) -> Array:
        """Add the env's picture to the state, with all that is not white as black."""
        from PIL import Image

        grey = Image.fromarray(self.env.render(mode="rgb_array")).convert("L")
        frame = np.asarray(grey.resize((self.COLS, self.ROWS), Image.Resampling.BICUBIC)) == _WHITE
        earlier = self.image_memory[:-1]
        self.image_memory = np.concatenate([frame[None], earlier], dtype=np.float32)
        return self.image_memory[None]

    def reset(self) -> Array:
        """Begin an episode, whose first state is its first frame several times."""
        self.env.reset()
        self.image_memory = np.zeros((self.REM_STEP, self.ROWS, self.COLS), np.float32)
        self.image_memory = self.GetImage()[0, :1].repeat(self.REM_STEP, axis=0)
        return self.image_memory[None]

    def step(self, action: Any) -> tuple[Any, ...]:
        """The env's four results, with the frames in place of its observation."""
        _, *others = self.env.step(action)
        return self.GetImage(), *others
