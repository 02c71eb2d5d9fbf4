import collections
import dataclasses
import json
import queue

import numpy as np
import pytest
import tensorflow as tf

from keras_rl_parallel.handwritten.stored_values import Unstorable, ValueCodec

Step = collections.namedtuple("Step", "state reward")


@dataclasses.dataclass
class Entry:
    priority: float
    step: Step


def through_files(value, classes=(Step, Entry)):
    arrays = {}
    text = json.dumps(ValueCodec(arrays, [Step, Entry]).pack([value]))
    np.savez("arrays.npz", **arrays)
    with np.load("arrays.npz", allow_pickle=False) as stored:
        return ValueCodec(dict(stored), classes).unpack(json.loads(text))[0], len(arrays)


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 3, -np.inf, "é", np.float32(2), np.int8(1), (), [[1], [2.0, "x"]]],
        {"a": {1: (2, 3)}, (0, 1): {4}, "b": {}},
        collections.deque([Entry(0.5, Step(np.arange(3), 1)), Step(None, 2.5)], maxlen=7),
        [np.zeros((2, 0)), np.array(1.5), np.ones((2, 2), np.uint8), np.array(["a", "bc"])],
        np.array([[0, (np.ones(2), 1)], [None, 0]], object),
        [tf.constant([1.0, 2.0]), tf.constant(3)],
    ],
)
def test_values_come_back_with_their_types(value):
    assert repr(through_files(value)[0]) == repr(value)


def test_replay_takes_few_arrays_and_a_state_that_two_steps_share_is_stored_once():
    states = [*np.random.default_rng(0).random((5001, 4))]
    replay = [(states[n], n % 2, -10 if n % 9 else 1.0, states[n + 1], False) for n in range(5000)]
    restored, count = through_files(replay)
    assert repr(restored[::499]) == repr(replay[::499]) and count < 15
    assert restored[7][3] is restored[8][0]


def test_only_the_given_classes_are_stored_or_made():
    with pytest.raises(Unstorable, match="a Queue"):
        through_files([queue.Queue()])
    with pytest.raises(LookupError):
        through_files(Step(1, 2), classes=())
