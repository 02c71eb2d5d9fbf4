"""What the automatic scaling of observations and rewards can do inside an agent's networks."""

import dataclasses
from collections.abc import Mapping

from keras_rl_parallel.agents.config import AgentConfig
from keras_rl_parallel.envs.observations import ObservationSpec
from keras_rl_parallel.learner.bound import BoundModel
from keras_rl_parallel.learner.first_layers import FirstLayers
from keras_rl_parallel.learner.value_head import find_value_head
from keras_rl_parallel.replay.standardization import Standardization
from keras_rl_parallel.replay.value_scale import ValueScale


class NetworkUnits:
    """Finds the layers by which the learner changes the networks' units.

    `networks` are by their argument's name, and are kept with those layers marked. `notices` tell
    the user what could not be done.
    """

    def __init__(
        self,
        networks: Mapping[str, BoundModel],
        value_role: str,
        config: AgentConfig,
        spec: ObservationSpec,
        *,
        scales_inputs: bool,
    ) -> None:
        self.networks = dict(networks)
        self.notices: list[str] = []
        self.first_layers = FirstLayers(networks, spec) if scales_inputs else None
        self._gamma = config.gamma
        self._head = None
        for role, layers in self.first_layers.by_role.items() if self.first_layers else ():
            self.networks[role] = dataclasses.replace(networks[role], first_layers=layers)
            has_own = any(
                "Normalization" in type(x).__name__ and not x.trainable_weights
                for x in networks[role].layers
            )
            if Standardization.of(spec).leaves and not (layers or has_own):
                self.notices.append(
                    f"the {role} does not begin with a stock dense, convolutional or recurrent "
                    "layer, so it learns on raw observations; `normalize_observations=True` "
                    "standardizes them"
                )
        if config.reward_scale == "auto":
            self._head = find_value_head(networks[value_role], spec)
            self.networks[value_role] = dataclasses.replace(
                self.networks[value_role], value_head=self._head
            )
            if not self._head:
                self.notices.append(
                    f"the {value_role} does not end in a trainable linear layer, so rewards are "
                    "not rescaled; if they are far from 1, add one or set `reward_scale`"
                )

    def new_value_scale(self) -> ValueScale | None:
        return ValueScale(self._gamma, self._head.shifted is not None) if self._head else None
