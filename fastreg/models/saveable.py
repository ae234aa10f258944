"""The `save` method of results."""

import os


class Saveable:
    """A subclass needs a line in the table of models/saving/kinds.py."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this result as JSON, without its rows, for `fastreg.load` in this or any later
        release. If that fails, a file that was already there is left as it was.
        """
        from fastreg.models.saving import save

        save(self, path)
