"""The package's warning categories, and the errors that several of its folders raise."""


class LoaderWarning(UserWarning):
    """The base of every warning that the package gives. Filter by it, or by a subclass.

    Example:
        >>> import warnings
        >>> from merlin.loader import Dataset, LoaderBase
        >>> from merlin.loader.errors import LoaderWarning, PerformanceWarning
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", LoaderWarning)
        ...     warnings.simplefilter("ignore", PerformanceWarning)
        ...     len(list(LoaderBase(Dataset({"age": [31, None]}), 2)))
        1
    """


class IgnoredDataWarning(LoaderWarning):
    """A file, a column or a schema is left out."""


class AmbiguousDataWarning(LoaderWarning):
    """The data could be meant in more than one way. The message says which was taken."""


class PerformanceWarning(LoaderWarning):
    """The job takes more time or memory than it needs to."""


class UsageWarning(LoaderWarning):
    """A call works, but probably does not do what was meant."""


class SkippedStepWarning(LoaderWarning):
    """A gradient of sharded tables is not finite, so its step is left out."""


class TextError(ValueError):
    """A fault in a text file. Its reader puts the file's name in front."""
