"""Limits that keep a report quick, however long the run. The page says what each one left out."""

READ_GB = 2.0  # of episode files, over all runs
BROWSED_EPISODES = 1000
BROWSED_CHARS = 5_000_000
CODE_CHARS = 20_000  # of one turn
TEXT_CHARS = 6_000  # of one prompt, reply or piece of feedback
