"""Says that `CEMAgent` is left out."""

from keras_rl_parallel.compat.rl._left_out import refusal

raise refusal("CEMAgent")
