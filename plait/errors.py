"""The one exception that stands for a mistake by the user."""


class PlaitError(Exception):
    """A mistake that the user can fix. Its message names the cause, and the command line shows no traceback."""

    shared = False  # do all ranks raise it at the same point, so that none is left waiting?
