"""Models with code of their own."""

import keras
from keras import layers


class Subclassed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.hidden, self.drop, self.q = (
            layers.Dense(16, "relu"),
            layers.Dropout(0.1),
            layers.Dense(2),
        )

    def call(self, x, training=False):
        return self.q(self.drop(self.hidden(x), training=training))


def around(*middle):
    return keras.Sequential([layers.Dense(16, "relu"), *middle, layers.Dense(2)])
