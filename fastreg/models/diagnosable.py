"""The diagnostic methods of a fit."""


class Diagnosable:
    """Influence, collinearity, checks and figures."""
