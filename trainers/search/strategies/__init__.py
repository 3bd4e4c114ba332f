"""The strategies. Each is a function from a tree to a `Choice`, and keeps no state, so a search can resume."""

from random import Random

from rewards import plugins
from trainers.config import SearchConfig
from trainers.search.strategies import bandit, beam, evolve, mcts
from trainers.search.tree import Choice, Node, Tree

STRATEGIES = {"beam": beam.choose, "mcts": mcts.choose, "evolve": evolve.choose, "bandit": bandit.choose}


def choose(tree: Tree, config: SearchConfig, rng: Random) -> Choice:
    """Ask the config's strategy, which may be a user's own."""
    if config.strategy in STRATEGIES:
        return STRATEGIES[config.strategy](tree, config, rng)
    choice = plugins.run(config.strategy, "search.strategy", tree, config, rng)
    choice = Choice(choice) if choice is None or isinstance(choice, Node) else choice
    known = isinstance(choice, Choice) and isinstance(choice.hint, str) and isinstance(choice.others, list | tuple)
    if not known or not all(node in tree.nodes.values() for node in (*filter(None, [choice.parent]), *choice.others)):
        wanted = "a node of the tree, None, or a Choice of such nodes"
        raise plugins.PluginError(
            f"search.strategy '{config.strategy}' must return {wanted}, and not this {type(choice).__name__}."
        )
    return choice
