"""The pool: many workers and compilers behind one queue. `Pool._grade` in `pool.py` is a job's whole life."""
