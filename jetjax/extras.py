"""The optional parts, which pip installs as extras."""

import importlib.util


def require_extra(extra: str, module: str, what: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ValueError(f"{what} needs {module}: pip install 'jetjax[{extra}]'")
