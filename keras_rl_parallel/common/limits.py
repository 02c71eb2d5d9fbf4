"""The largest inputs that are accepted. Each is far above real use, and is checked at once."""

MOST_ACTORS = 4096
MOST_ENVS_PER_ACTOR = 4096
MOST_EPISODES_TO_EVALUATE = 1_000_000
MOST_BEST_MODELS = 1000
LARGEST_BATCH = 65_536
MOST_LAYERS = 100
MOST_HIDDEN_WEIGHTS = 200_000_000
LONGEST_N_STEP = 1000
LONGEST_SEQUENCE = 1000
MOST_RECURRENT_UNITS = 4096
MOST_EPOCHS = 1000
MOST_UPDATES_PER_STEP = 10_000
MOST_ACTIONS = 100_000  # Of a Discrete space, or elements of a Box.
MOST_COMBINATIONS = 4096  # Of a MultiDiscrete or MultiBinary action.
LARGEST_OBSERVATION = 50_000_000  # Numbers.
MOST_ONE_HOT_INPUTS = 1_000_000  # Choices of all Discrete parts of an observation.
DEEPEST_NESTING = 20  # Of spaces.
MOST_TRIALS = 10_000
LARGEST_SWEEP_FILE = 10_000_000  # Bytes.
LARGEST_LOG = 10_000_000  # Bytes of an actor's or a worker's log, before a new one is begun.
MOST_BYTES_TO_NODES, MOST_FILES_TO_NODES = 100_000_000, 20_000
