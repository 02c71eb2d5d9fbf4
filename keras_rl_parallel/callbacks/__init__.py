"""Callbacks, which watch and steer a run. Pass them to `fit(callbacks=[...])`."""

from keras_rl_parallel.callbacks.base import Callback
from keras_rl_parallel.callbacks.best_models import BestModels
from keras_rl_parallel.callbacks.notify import Notify
from keras_rl_parallel.callbacks.plots import LivePlot
from keras_rl_parallel.callbacks.stop_on import StopOn
from keras_rl_parallel.callbacks.tensorboard import TensorBoard

__all__ = ["BestModels", "Callback", "LivePlot", "Notify", "StopOn", "TensorBoard"]
