"""Sets an actor's copy of the agent up, and runs the user's loop on it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

from keras_rl_parallel.envs.checked import seed_generator
from keras_rl_parallel.envs.object_graph import is_generator
from keras_rl_parallel.handwritten.link import ActorLink
from keras_rl_parallel.handwritten.parts import Place, attributes, name_of, part_at, set_attribute
from keras_rl_parallel.handwritten.sharing import CopyAttributes
from keras_rl_parallel.handwritten.stand_ins import SharedList


@dataclasses.dataclass(frozen=True)
class Loop:
    """What each actor runs, on its copy of the agent."""

    agent: Any
    function: Callable[[Any, ActorLink], None]
    learner_methods: Sequence[Place]
    watched: Collection[str] = ()  # The names that those methods use.
    ignored: Collection[Place] = ()  # Attributes that are kept in step in another way.
    returning: Collection[Place] = ()  # The methods that may return a value.

    def __call__(self, link: ActorLink) -> None:
        for place, value in attributes(self.agent, link.envs):
            if is_generator(value):  # Or every copy would explore alike.
                seed_generator(value, [link.seed, *name_of(place).encode()])
        own = CopyAttributes(self.agent, link, self.watched, self.ignored)
        for place in self.learner_methods:
            is_list = isinstance(part_at(self.agent, place[:-1]), SharedList)
            if not (is_list and hasattr(SharedList, place[-1])):
                set_attribute(self.agent, place, self._forwarder(place, own, link))
        link.observers.append(own.exchange)
        own.exchange()
        self.function(self.agent, link)

    def _forwarder(self, place: Place, own: CopyAttributes, link: ActorLink) -> Callable[..., Any]:
        def forward(*arguments: Any, **keywords: Any) -> Any:
            values = own.own_values() if self.watched else {}
            link.call_method(place, arguments, keywords, values)
            if place in self.returning and place not in link.update.results:
                link.wait_until(lambda: place in link.update.results, releases_calls=True)
            return link.update.results.get(place)

        return forward
