"""Griffe extensions that adapt Stoker's docstrings to the API reference."""

import re

import griffe


class Examples(griffe.Extension):
    """Griffe formats `>>>` lines as code only under the plural heading."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


class NamedTuples(griffe.Extension):
    """Gives a named tuple the constructor that Python generates for it."""

    def on_class_members(self, *, cls, **kwargs):
        if "NamedTuple" in map(str, cls.bases):
            kind = griffe.ParameterKind.positional_or_keyword
            fields = [
                griffe.Parameter(name, annotation=field.annotation, kind=kind, default=field.value)
                for name, field in cls.attributes.items()
            ]
            parameters = griffe.Parameters(griffe.Parameter("self", kind=kind), *fields)
            cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
