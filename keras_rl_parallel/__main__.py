import sys

from keras_rl_parallel.cli.main import main

sys.exit(main())
