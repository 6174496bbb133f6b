"""Imports run one way, package by package, from the top of LAYERS to the bottom."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = [
    path for name in ("runtime", "export", "tools") for path in ROOT.glob(f"{name}/duplexrt*/**/*.py")
]
LAYERS = (
    "duplexrt_tools",
    "duplexrt_export",
    "duplexrt",  # The public names in __init__.py.
    "server ros",
    "assistant",
    "conversation pipelines",
    "brain dialogue",
    "turn_detection",
    "duplex",
    "commands",
    "models",
    "engines audio video text",
    "bundles",
    "config events utils",
    "errors _kernels _cuda_kernels",
)
LAYER_INDICES = {package: index for index, packages in enumerate(LAYERS) for package in packages.split()}
RUNTIME_INTERNALS = {
    "pipelines",
    "brain",
    "dialogue",
    "turn_detection",
    "duplex",
    "commands",
    "models",
    "engines",
}


def get_package(module):
    distribution, package = f"{module}.".split(".")[:2]
    return package if distribution == "duplexrt" and package in LAYER_INDICES else distribution


def list_imports():
    """Return (importing module, imported name) pairs, including imports inside functions."""
    imports = []
    for path in SOURCE_PATHS:
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts[1:])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{module} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imports += [(module, prefix + alias.name) for alias in node.names]
    return [(module, name) for module, name in imports if name.startswith("duplexrt")]


IMPORTS = list_imports()
PACKAGE_IMPORTS = {(get_package(module), get_package(name)) for module, name in IMPORTS}


def test_every_package_has_a_layer():
    packages = {
        path.relative_to(ROOT).with_suffix("").parts[2]
        for path in SOURCE_PATHS
        if "runtime" in path.relative_to(ROOT).parts[:1]
    }
    assert packages - LAYER_INDICES.keys() == {"__init__"}


def test_no_package_imports_a_higher_layer_or_forms_a_cycle():
    assert len(IMPORTS) > 1000
    assert not [
        pair for pair in IMPORTS if LAYER_INDICES[get_package(pair[1])] < LAYER_INDICES[get_package(pair[0])]
    ]
    assert not [
        (first, second)
        for first, second in PACKAGE_IMPORTS
        if first < second and (second, first) in PACKAGE_IMPORTS
    ]


def test_server_and_ros_import_no_runtime_internals():
    assert not [
        pair for pair in PACKAGE_IMPORTS if pair[0] in ("server", "ros") and pair[1] in RUNTIME_INTERNALS
    ]


def test_no_runtime_module_imports_a_family_other_than_its_own():
    families = [
        f"duplexrt.pipelines.{path.parent.name}."
        for path in ROOT.glob("runtime/duplexrt/pipelines/*/loader.py")
    ]
    assert len(families) >= 4
    assert not [
        (module, name)
        for module, name in IMPORTS
        for family in families
        if module.startswith("duplexrt.") and name.startswith(family) and not module.startswith(family)
    ]


def test_class_names_are_unique():
    counts = Counter(
        node.name
        for path in SOURCE_PATHS
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []
