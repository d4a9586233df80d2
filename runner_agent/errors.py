"""Errors that users see. Each kind has its exit status."""

from collections.abc import Iterable


class KitError(Exception):
    """The work was tried, and failed."""

    exit_code = 1

    def __init__(self, cause: str, hint: str = "", where: object = None) -> None:
        self.cause = cause
        self.hint = hint
        self.where = where
        self.message = f"{where}: {cause}" if where else cause
        super().__init__(self.message)


class InputError(KitError):
    """Bad usage or input."""

    exit_code = 2


class MachineError(KitError):
    """This machine cannot do it."""

    exit_code = 3


class Stopped(Exception):
    """Work was given up because its `Stop` was requested."""


def explain(error: Exception) -> KitError:
    """Put any exception into the form that is shown to users."""
    if isinstance(error, KitError):
        return error
    if isinstance(error, OSError):
        return MachineError(
            error.strerror or str(error),
            "check the path, its permissions and the free disk space",
            error.filename,
        )
    return KitError(
        f"internal error: {type(error).__name__}: {error}",
        "this is a bug in gpu-runner; run it again with --debug and report the traceback",
    )


def suggest(word: str, known: Iterable[str], kind: str = "keys") -> str:
    """A hint with the near miss of `word`, or else with what would have been right."""
    import difflib

    choices = list(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f'did you mean "{close[0]}"?'
    if not choices:
        return f"there are no {kind}"
    return f"known {kind}: {', '.join(choices[:30])}" + (", ..." if len(choices) > 30 else "")
