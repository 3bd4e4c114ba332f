"""Problems in the formats of SOL-ExecBench and FlashInfer-Trace, and their solutions. See `docs/problems.md`.

`loading.py` turns a problem into an ordinary task, and `solutions.py` turns a solution into ordinary code.
"""
