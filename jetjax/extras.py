"""The optional parts, which pip installs as extras."""

import importlib.util


class MissingExtraError(ModuleNotFoundError, ValueError):
    """An import's error to a program, and a mistake of one line to the command."""


def require_extra(extra: str, module: str, what: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise MissingExtraError(f"{what} needs {module}: pip install 'jetjax[{extra}]'")
