"""The rules that docs/architecture.md gives for imports."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports_in(folder, *, typing=True):
    """Each module, with all that it imports anywhere: modules, and names within them."""
    found = {}
    for path in (ROOT / folder).rglob("*.py"):
        names = found[".".join(path.relative_to(ROOT).with_suffix("").parts)] = set()
        text = path.read_text()
        text = text if typing else re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", text)
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names.update([node.module, *(f"{node.module}.{a.name}" for a in node.names)])
    return found


def test_the_engine_has_no_circle_of_imports():
    order = list(graphlib.TopologicalSorter(imports_in("jetjax/engine")).static_order())
    assert order.index("jetjax.engine.loop") < order.index("jetjax.engine.engine")


def test_no_modules_import_one_another_in_a_circle_at_run_time():
    found = imports_in("jetjax", typing=False) | imports_in("pallas_kernels", typing=False)
    order = list(graphlib.TopologicalSorter(found).static_order())
    assert order.index("jetjax.completion_html") < order.index("jetjax.outputs")


def test_only_the_engines_constructor_names_a_feature():
    naming = {
        module
        for module, names in imports_in("jetjax/engine").items()
        if ".features." not in module
        and any(".features." in name and ".features.feature" not in name for name in names)
    }
    assert naming == {"jetjax.engine.engine"}


def test_scheduling_uses_no_jax():
    names = set().union(*imports_in("jetjax/engine/scheduling").values())
    assert "numpy" in names
    assert not any(name.partition(".")[0] == "jax" for name in names)


def test_tests_do_not_import_one_another():
    names = set().union(*imports_in("tests").values())
    assert "tests.helpers" in names
    assert not [name for name in names if name.startswith("tests.") and ".test_" in name]
