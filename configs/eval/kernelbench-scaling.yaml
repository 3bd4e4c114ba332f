# Sequential test-time scaling as in the Dr. Kernel paper: 14 turns, each after the first prompt and the 4 best so far.
# Its release keeps the best 4 adjacent turns: eval.history=window.
extends: eval/kernelbench
eval:
  turns: 14
  history: best
  window: 4
