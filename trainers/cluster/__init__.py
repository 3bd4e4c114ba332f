"""The machines that train and serve: joining a Ray cluster, reserving room on it, and checking its nodes."""
