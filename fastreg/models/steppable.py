"""The methods by which a fit tries its terms one at a time."""


class Steppable:
    """Adding and dropping single terms."""
