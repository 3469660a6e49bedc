"""Checks that the docs, the dependencies and the package layout agree with the code."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from localecb import Recommender, Scenario
from localecb.logs.cleaning import COLUMN_ROLES
from support.reference import DOCS, PAGE_RENDERERS
from support.serve_config import check_serve_config

ROOT = DOCS.parent
SOURCE_DIRECTORIES = "platform", "serve", "tune", "jobs"
FORBIDDEN_IMPORTS = {
    "platform": {"ray", "localecb_serve", "localecb_tune", "localecb_jobs"},
    "serve": {"localecb_tune", "localecb_jobs"},
    "tune": {"localecb_serve", "localecb_jobs"},
}
SETTING_ACCESSORS = [
    ("serving.replicas", "get_replica_range"),
    ("semi_ts.segment_by", "segment_fields"),
    ("features.profile", "demographic_fields"),
]
"""Settings that are read through a method or property of the scenario."""
HYPERBANDIT_TRAINING_MODULES = "hypernetwork", "torch_trainer"
FEATURE_MODEL_SECTIONS = {"content", "full_linucb"}
"""The sections that inherit `FeatureModelSettings`."""


def iter_imports(directory):
    """Yield the module name and the importing file of each import under `directory`."""
    for path in (ROOT / directory).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                yield node.module, path
            elif isinstance(node, ast.Import):
                yield from ((alias.name, path) for alias in node.names)


@pytest.mark.parametrize("name", PAGE_RENDERERS)
def test_generated_pages_are_current(name):
    assert (DOCS / name).read_text(encoding="utf-8") == PAGE_RENDERERS[name](), "run `make docs`"


def test_relative_links_in_the_docs_resolve():
    for page in (ROOT / "README.md", *DOCS.rglob("*.md")):
        for target in re.findall(r"]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_python_guide_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide, namespace = (DOCS / "python.md").read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", guide, re.S)[:2]:
        exec(example, namespace)
    assert len(set(namespace["slate"].item_ids) & {"bibimbap", "ramen", "tacos"}) == 2
    assert Recommender.load("model").model.block_count == 1


def test_every_dependency_is_used_and_every_import_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *project["optional-dependencies"]["llm"]]
    declared = {canonicalize_name(Requirement(line).name) for line in requirements}
    package_names = {
        module.split(".")[0]
        for directory in SOURCE_DIRECTORIES
        for module, path in iter_imports(directory)
        # Only a plug-in's own tests import `localecb.testing`, so they have pytest installed.
        if (module, path) != ("pytest", ROOT / "platform/localecb/testing.py")
    }
    distributions = packages_distributions()
    imported = [
        set(map(canonicalize_name, distributions[name]))
        for name in package_names - sys.stdlib_module_names - {"pydantic_core"}
        if not name.startswith("localecb")
    ]
    assert [providers for providers in imported if not providers & declared] == []
    # SQLAlchemy and uvicorn import these.
    assert declared - set().union(*imported) == {"psycopg", "httptools"}


def test_every_setting_is_read_by_a_file_that_names_its_section():
    """For each setting, a file outside `scenario/` must read an attribute of that name."""
    read_keys = set(map("columns.{}".format, COLUMN_ROLES))
    keys = {".".join(key.split(".")[:2]) for key in Scenario().to_flat_dict()}
    sections = {key.partition(".")[0] for key in keys}
    paths = (path for directory in SOURCE_DIRECTORIES for path in (ROOT / directory).rglob("*.py"))
    for path in paths:
        if path.parent.name != "scenario":
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
            identifiers = {node.id.lower() for node in nodes if isinstance(node, ast.Name)}
            # A ranker's module is named after its section, which it reads as `self.settings`.
            module_name = "hyperbandit" if path.stem in HYPERBANDIT_TRAINING_MODULES else path.stem
            module_names = {module_name} if path.parent.name == "rankers" else set()
            if path.stem == "feature_model":
                module_names = FEATURE_MODEL_SECTIONS
            named_sections = sections & (attributes | identifiers | module_names)
            read_keys |= attributes | {key for key, name in SETTING_ACCESSORS if name in attributes}
            read_keys |= {f"{section}.{name}" for section in named_sections for name in attributes}
    assert keys - read_keys == set()


def test_every_alert_is_documented():
    (group,) = yaml.safe_load((ROOT / "k8s/base/monitoring/alerts.yaml").read_text())["groups"]
    documented_alerts = re.findall(r"`(Localecb\w+)`", (DOCS / "operations.md").read_text("utf-8"))
    assert [rule["alert"] for rule in group["rules"]] == documented_alerts


def test_ray_accepts_the_serve_config():
    assert check_serve_config((ROOT / "serve/config.yaml").read_text()) == ["menu", "theme"]


@pytest.mark.parametrize("directory", FORBIDDEN_IMPORTS)
def test_packages_import_only_lower_layers(directory):
    for module, path in iter_imports(directory):
        assert module.split(".")[0] not in FORBIDDEN_IMPORTS[directory], path
        offline_packages = {"evaluation", "release", "tune"}
        is_on_serving_path = offline_packages.isdisjoint(path.relative_to(ROOT).parts)
        assert not (is_on_serving_path and "evaluation" in module), path
