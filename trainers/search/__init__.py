"""`kernelgym optimize`: a search over a stored tree of candidates. These names are for a strategy of your own."""

from trainers.search.tree import Choice, Idea, Node, Tree

__all__ = ["Choice", "Idea", "Node", "Tree"]
