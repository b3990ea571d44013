"""Holds docs/api.md to the code, in both directions."""

import enum
import importlib.util
import inspect
import pkgutil
import re
import sys
import tomllib
from pathlib import Path
from unittest.mock import MagicMock

import pytest

import stoker.compat.mlio.integ

ROOT = Path(__file__).parents[1]
PARTS = re.split(r"^## (.*)", (ROOT / "docs" / "api.md").read_text(), flags=re.MULTILINE)
SECTIONS = {title.strip("`"): text for title, text in zip(PARTS[1::2], PARTS[2::2], strict=True)}

# What has no underscore only because other modules of Stoker use it.
PRIVATE_MODULES = {"stoker.compat.hooks", "stoker.compat.huggingface"}
PRIVATE_MODULES |= {"stoker.compat.callback", "stoker.compat.pytorch_lightning"}
PRIVATE_MEMBERS = {
    "Audio": "decode_tracks names open take",
    "Blobs": "data lengths packed starts view",
    "Context": "channels_first field items seek subset",
    "Feature": "batch batch_with_nulls child decode_example draws kind override pictures rows "
    "rows_with_nulls stacked",
    "Files": "content_digest each_name find is_folder local_path names path place_digest prefix "
    "read_bytes root searched shelf stamps store take under version_digest",
    "Image": "channels geometry output refuses_depth",
    "Ragged": "lengths of",
    "RandomCrop": "boxes",
    "Source": "blocks corrections extents lend settings with_matrix",
    "Tensor": "stores_shape",
    "Video": "choose geometry open places sound",
}
# Users get these from Stoker, or subclass them, and never call them.
NOT_CALLED = {"Batch", "Blobs", "Context", "Dataset", "Files", "Reading", "Record", "DeviceArray"}
NOT_CALLED |= {"memoryview"}


def entries(section):
    """The code in the first column of a section's tables."""
    cells = re.findall(r"^\| (`.*?) \|", SECTIONS[section], re.MULTILINE)
    return [code for cell in cells for code in re.findall(r"`(.*?)`", cell)]


def modules():
    """Each public module, the section that lists it, and what goes before its names there."""
    for name in ("stoker", "stoker.extend", "stoker.compat.mlio"):
        yield name, name, ""
    for package in (stoker.compat, stoker.compat.mlio.integ):
        for found in pkgutil.iter_modules(package.__path__):
            name = f"{package.__name__}.{found.name}"
            if not found.ispkg and name not in PRIVATE_MODULES:
                slow = name.removeprefix("stoker.compat.") in ("accelerate", "lightning", "ray")
                marks = [pytest.mark.peer] * slow
                yield pytest.param(name, package.__name__, f"{found.name}.", marks=marks)


def exports(module):
    own = (n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]


def members(cls):
    """Those that a class adds to its bases and its arguments. A callback's are Lightning's."""
    if issubclass(cls, enum.Enum | Exception) or cls.__name__ == "LoaderCallback":
        return set()
    names = {*vars(cls), *inspect.get_annotations(cls)}
    names -= set(PRIVATE_MEMBERS.get(cls.__name__, "").split())
    names -= {parameter.name for parameter in parameters(cls) or ()}
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("stoker")]
    inherited = {name for base in bases for name in vars(base)}
    return {name for name in names - inherited if name[0] != "_"}


def parameters(value):
    """None for what is not called."""
    if inspect.isclass(value):
        if value.__name__ in NOT_CALLED or issubclass(value, enum.Enum | Exception):
            return None
    elif not inspect.isroutine(value) or not callable(value):
        return None
    return [one for one in inspect.signature(value).parameters.values() if one.name != "self"]


def check_signature(code, value):
    actual = parameters(value)
    if "(" not in code:
        assert not actual and not inspect.isfunction(value), f"{code} lacks its signature"
        return
    stub = eval(f"lambda {code[code.index('(') + 1 : -1]}: None", {"Raw": stoker.Raw})
    listed = parameters(stub)
    assert [(one.name, one.kind) for one in listed] == [(one.name, one.kind) for one in actual]
    for said, real in zip(listed, actual, strict=True):
        hidden = said.default is ... or repr(real.default) == "<factory>"
        same = real.default is not real.empty if hidden else said.default == real.default
        assert same, f"{code}: the default of {real.name} is {real.default!r}"


@pytest.mark.parametrize(("name", "section", "prefix"), list(modules()))
def test_the_reference_has_every_name_member_and_parameter(name, section, prefix, monkeypatch):
    if prefix in ("mxnet.", "tensorflow."):  # Only signatures are read, so these need not exist.
        monkeypatch.setitem(sys.modules, prefix[:-1], MagicMock())
    spec = importlib.util.find_spec(name)
    if section.endswith("integ"):  # A copy, so that no other test meets the stand-in.
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    else:
        module = importlib.import_module(name)
    public = {export: getattr(module, export) for export in exports(module)}
    for export, cls in [item for item in public.items() if inspect.isclass(item[1])]:
        if cls is memoryview:
            continue
        public |= {f"{export}.{member}": getattr(cls, member, None) for member in members(cls)}
    codes = [code.removeprefix(prefix) for code in entries(section) if code.startswith(prefix)]
    listed = {code.partition("(")[0]: code for code in codes}
    assert set(listed) == set(public)
    for key, code in listed.items():
        check_signature(code, public[key])


def test_the_reference_has_every_extra_and_variable():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert sorted(entries("Extras")) == sorted(project["optional-dependencies"])
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert set(entries("Environment variables")) == set(re.findall(r"\bSTOKER_[A-Z_]+", code))
