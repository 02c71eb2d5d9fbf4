import runpy

import pytest
from helpers import ROOT

from keras_rl_parallel.actors.messages import Call
from keras_rl_parallel.handwritten.code_reach import reach_of
from keras_rl_parallel.handwritten.delivery import Turns, may_ignore_order

AGENTS = runpy.run_path(str(ROOT / "examples/tutorial_agents.py"))["AGENTS"]


@pytest.mark.parametrize("name", AGENTS)
def test_of_the_tutorial_agents_only_a2c_needs_whole_episodes(name):
    make, _, _, methods = AGENTS[name]
    agent = make()
    reach = reach_of([getattr(agent, method) for method in methods], [type(agent)])
    assert may_ignore_order(agent, reach) == (name != "a2c")


def test_others_wait_for_an_actor_that_has_sent_a_part_of_its_episode():
    def due(actor, *names):
        calls = tuple(Call(name, bytes([actor])) for name in names)
        return [(call.name, *call.pickled_arguments) for call in turns.due(actor, calls)]

    turns = Turns()
    assert due(0, "begin", "method") == [("method", 0)]
    assert due(1, "begin", "method", "print") == [("print", 1)]
    assert due(2, "method") == []
    assert due(0, "method", "end") == [("method", 0), ("method", 1)]
    turns.give_up(1)
    assert due(0) == [("method", 2)]
