"""`make gpu-check`: all that one GPU can prove with no Ray, vLLM or network. `docs/gpu-check.md` describes it.

`parts.py` lists the parts, and each has a module of its name. `harness.py` runs each in a process of its own. That
process alone imports KernelGym, so the harness starts on a machine whose missing packages are still in wheels.
"""
