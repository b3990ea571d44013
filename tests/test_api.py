"""Checks the public API against its reference pages, its frozen signatures and its docstrings."""

import doctest
import enum
import importlib.util
import inspect
import pkgutil
import re
import sys
import tomllib
from unittest.mock import MagicMock

import numpy as np
import pytest
import yaml

import stoker.compat.mlio.integ

from pages import ROOT, write_common_files

# Each line is a public name with its signature. Add to this file, but change a line only together
# with an upgrade step in the changelog.
FROZEN = (ROOT / "tests" / "docs" / "public_api.txt").read_text().splitlines()

# These modules have no underscore only because other modules of Stoker import them.
PRIVATE_MODULES = {"stoker.compat.hooks", "stoker.compat.huggingface"}
PRIVATE_MODULES |= {"stoker.compat.callback", "stoker.compat.pytorch_lightning"}
PEER_MODULES = {"stoker.compat.accelerate", "stoker.compat.lightning", "stoker.compat.ray"}
PEER_MODULES |= {"stoker.compat.transformers"}

# Users get this class from `Video(lazy=True)`, and do not import it.
LAZY_VIDEO = "stoker.features.video.lazy.LazyVideo"

# These classes also have members for Stoker's own use, so only their frozen members are public. In
# every other class, each member without an underscore is public.
PARTLY_PUBLIC = {"Audio", "ClassLabel", "Image", "Tensor", "Video", "Views"}
PARTLY_PUBLIC |= {"AspectSizes", "FixedCrop", "NativeSize", "RandomCrop", "ScaleJitter"}
PARTLY_PUBLIC |= {"Boxes", "Keypoints", "LogMel", "Mask"}
PARTLY_PUBLIC = {f"stoker.{name}" for name in PARTLY_PUBLIC} | {
    f"stoker.extend.{name}"
    for name in ("Blobs", "Blocks", "Context", "Extents", "Feature", "Files", "Ragged", "Source")
}
PARTLY_PUBLIC |= {LAZY_VIDEO}

# Users get these from Stoker, so their constructors are private.
NOT_CALLED = {"Batch", "Blobs", "Context", "Dataset", "Files", "Reading", "Record", "DeviceArray"}
NOT_CALLED |= {"LazyVideo"}


def module_names():
    yield from ("stoker", "stoker.augment", "stoker.extend")
    yield from ("stoker.compat.mlio", "stoker.compat.transformers")
    for package in (stoker.compat, stoker.compat.mlio.integ):
        for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if not info.ispkg and info.name not in PRIVATE_MODULES:
                yield info.name


MODULES = list(module_names())


def in_module(path, module_name):
    """Whether the longest public module that `path` starts with is this one."""
    return max((name for name in MODULES if path.startswith(f"{name}.")), key=len) == module_name


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.peer] * (name in PEER_MODULES)) for name in MODULES
    ]
)
def module(request, monkeypatch):
    library = request.param.removeprefix("stoker.compat.mlio.integ.")
    if library not in ("mxnet", "tensorflow"):
        return importlib.import_module(request.param)
    # These libraries are not installed. The module is a copy, so that no other test sees the mock.
    monkeypatch.setitem(sys.modules, library, MagicMock())
    spec = importlib.util.find_spec(request.param)
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    return copy


def exports(module):
    defined_here = (
        key
        for key, value in vars(module).items()
        if getattr(value, "__module__", "") == module.__name__
    )
    return getattr(module, "__all__", None) or [name for name in defined_here if name[0] != "_"]


def members(path, cls):
    """Returns the public members that a class adds to those of its bases and to its arguments."""
    # The members of these adapters belong to the interfaces of Lightning and Hugging Face.
    is_adapter = cls.__name__ in ("LoaderCallback", "LoaderMixin")
    if issubclass(cls, enum.Enum | Exception | memoryview) or is_adapter:
        return set()
    names = {*vars(cls), *inspect.get_annotations(cls)}
    settable = {name for name in names if getattr(vars(cls).get(name), "fset", None)}
    names -= {parameter.name for parameter in parameters(cls) or ()} - settable
    bases = [base for base in cls.__mro__[1:] if base.__module__.startswith("stoker")]
    names -= {name for base in bases for name in (*vars(base), *inspect.get_annotations(base))}
    if path in PARTLY_PUBLIC:
        frozen = {line.partition("(")[0] for line in FROZEN}
        return {name for name in names if f"{path}.{name}" in frozen}
    return {name for name in names if name[0] != "_"}


def public_objects(module):
    """Returns each public name and member of a module, by its full path."""
    objects = {f"{module.__name__}.{name}": getattr(module, name) for name in exports(module)}
    objects = {path: value for path, value in objects.items() if not inspect.ismodule(value)}
    if module is stoker:
        objects[LAZY_VIDEO] = pkgutil.resolve_name(LAZY_VIDEO)
    for path, value in list(objects.items()):
        for member in members(path, value) if inspect.isclass(value) else ():
            objects[f"{path}.{member}"] = getattr(value, member, None)
    return objects


def parameters(value):
    """Returns the parameters of a class or function, or None if users do not call it."""
    if inspect.isclass(value):
        if value.__name__ in NOT_CALLED or issubclass(value, enum.Enum | Exception | memoryview):
            return None
    elif not inspect.isroutine(value) or not callable(value):
        return None
    return [item for item in inspect.signature(value).parameters.values() if item.name != "self"]


def signature(value):
    """Returns the parameters and their defaults, or the members of an enumeration."""
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return f"({' | '.join(value.__members__)})"
    if (params := parameters(value)) is None:
        return ""
    # The default runtime is a private object.
    params = [item.replace(default=...) if item.name == "runtime" else item for item in params]
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in params]))


def reference_paths():
    """Yields the full path of each name and member that the pages in docs/api show."""
    for page in (ROOT / "docs" / "api").glob("*.md"):
        for path, settings in re.findall(r"^::: (\S+)\n((?: .*\n)*)", page.read_text(), re.M):
            yield path
            options = yaml.safe_load(settings)["options"] if settings else {}
            shows_constructor = options.get("merge_init_into_class", True)
            assert shows_constructor == (path.rpartition(".")[2] not in NOT_CALLED), path
            yield from (f"{path}.{member}" for member in options.get("members", []))


def test_the_reference_shows_exactly_the_public_names(module):
    shown = [path for path in reference_paths() if in_module(path, module.__name__)]
    assert sorted(shown) == sorted(public_objects(module))


def test_the_public_signatures_are_frozen(module):
    actual = {path + signature(value) for path, value in public_objects(module).items()}
    assert actual == {line for line in FROZEN if in_module(line, module.__name__)}


def docstring_of(value):
    if not inspect.isclass(value):
        return value.__doc__ or ""
    class_doc = vars(value).get("__doc__") or ""
    # dataclass and NamedTuple generate a docstring of this form.
    if class_doc.startswith(f"{value.__name__}("):
        return ""
    return class_doc + "\n" + (getattr(vars(value).get("__init__"), "__doc__", None) or "")


def test_every_docstring_describes_each_argument(module):
    missing = []
    for path, value in public_objects(module).items():
        if value is memoryview or not (inspect.isclass(value) or inspect.isroutine(value)):
            continue
        text = docstring_of(value)
        if not text.strip():
            missing.append(f"{path} has no docstring")
        for name in (parameter.name for parameter in parameters(value) or ()):
            if not re.search(rf"^ +\*{{0,2}}{name}( \(.*\))?: ", text, re.M):
                missing.append(f"{path} does not describe {name}")
    assert not missing, "\n".join(missing)


def test_the_examples_in_docstrings_run(module, tmp_path, monkeypatch, cache):
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    objects = {module.__name__: module} | public_objects(module)
    for path, value in objects.items():
        if ">>>" not in (text := docstring_of(value)):
            continue
        write_common_files(tmp_path / path)
        monkeypatch.chdir(tmp_path / path)
        names = {"stoker": stoker, "np": np}
        example = doctest.DocTestParser().get_doctest(text, names, path, None, None)
        runner.run(example, out=report.append)
    assert not runner.failures, "".join(report)


def first_column(section):
    """Returns the code in the first column of a table on the installation page."""
    text = (ROOT / "docs" / "reference" / "installation.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", text.split(f"## {section}\n")[1].split("\n## ")[0], re.M)
    return [code for cell in cells for code in re.findall(r"`(.*?)`", cell)]


def test_every_extra_and_variable_is_documented():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert sorted(first_column("Extras")) == sorted(project["optional-dependencies"])
    code = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    variables = set(re.findall(r"\bSTOKER_[A-Z_]+", code))
    assert set(first_column("Environment variables")) == variables
