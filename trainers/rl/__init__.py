"""Reinforcement learning. `loop.py` names the stages of a step, and the other modules implement them."""
