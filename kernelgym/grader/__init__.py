"""The trusted side of grading. It runs the task, keeps the answers, compares outputs and writes the verdict."""
