"""A simulated GPU node. It shares no code with the product, so that it can prove it wrong."""


class SimError(Exception):
    """A request that the machine refuses. The message names the cause and the remedy."""
