"""Training, evaluation and reports, used through the `kernelgym` command. The RL loop is in `rl/loop.py`."""
