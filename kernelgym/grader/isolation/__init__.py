"""Runs each task's referee in a process of its own, so that a task's state reaches no other task, nor the caller."""
