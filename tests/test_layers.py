"""Each package imports only from itself and from the packages before it."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxinv"
LAYERS = """core tracing linalg transforms optimize spaces responses priors spectra fields likelihoods problem
preconditioners solvers inference diagnostics io plotting""".split()  # noqa: SIM905


def test_imports_go_one_way():
    upward_imports = [
        f"{path.relative_to(PACKAGE)} imports {node.module}"
        for path in PACKAGE.glob("*/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        and (node.module or "").startswith("jaxinv.")
        and LAYERS.index(node.module.split(".")[1]) > LAYERS.index(path.relative_to(PACKAGE).parts[0])
    ]
    assert upward_imports == []
