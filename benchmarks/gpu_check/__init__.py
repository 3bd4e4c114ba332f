"""`make gpu-check`: every check that needs one GPU but no Ray, vLLM or network. See `docs/gpu-check.md`.

`parts.py` lists the parts, each of which is a module. `harness.py` runs each part in a child process. Only the children
import KernelGym, so the harness can start before an offline machine's missing packages are unpacked.
"""
