"""The failure that the command reports without a traceback."""


class BenchmarkError(Exception):
    """The benchmark cannot go on. The message gives the cause and the remedy."""
