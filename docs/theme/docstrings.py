"""Griffe extensions that adapt Stoker's docstrings to the API reference."""

import dataclasses
import re

import griffe


class Examples(griffe.Extension):
    """Griffe formats `>>>` lines as code only under the plural heading."""

    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)


class Attributes(griffe.Extension):
    """Gives each attribute its description from the class's docstring, so no entry is empty."""

    def on_class_members(self, *, cls, **kwargs):
        section = cls.docstring.value.partition("\nAttributes:\n")[2] if cls.docstring else ""
        for name, attribute in cls.attributes.items():
            entry = re.search(rf"(?m)^    {name}: (.*(\n        .*)*)", section)
            if entry and not attribute.docstring:
                attribute.docstring = griffe.Docstring(entry[1], parent=attribute)


class Enumerations(griffe.Extension):
    """Lists an enumeration's members in one sentence, unless its docstring names them all."""

    def on_class_members(self, *, cls, **kwargs):
        if cls.docstring and any(str(base).endswith("Enum") for base in cls.bases):
            names = [name for name in cls.attributes if name.isupper()]
            if not all(name in cls.docstring.value for name in names):
                cls.docstring.value += f"\n\nIts members are `{'`, `'.join(names)}`."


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


class Definitions(griffe.Extension):
    """Shows constants and type aliases by their definitions, because their names are private."""

    def on_package(self, *, pkg, **kwargs):
        self.package = pkg
        self.expand_members(pkg)

    def expand_members(self, parent):
        for member in parent.members.values():
            if member.is_alias:
                continue
            if member.is_function:
                member.returns = self.expand(member.returns)
                for parameter in member.parameters:
                    parameter.annotation = self.expand(parameter.annotation)
                    parameter.default = self.expand(parameter.default)
            elif member.is_attribute and parent.is_class:
                member.annotation = self.expand(member.annotation)
                member.value = self.expand(member.value)
            else:
                self.expand_members(member)

    def expand(self, expression, expanding=()):
        """Replaces names throughout an expression. `expanding` stops at a recursive alias."""
        if isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
            path = expression.canonical_path
            value = None if path in expanding else self.definition(path)
            return expression if value is None else self.expand(value, (*expanding, path))
        if isinstance(expression, list):
            return [self.expand(item, expanding) for item in expression]
        if isinstance(expression, griffe.Expr):
            parts = {
                field.name: self.expand(getattr(expression, field.name), expanding)
                for field in dataclasses.fields(expression)
            }
            return dataclasses.replace(expression, **parts)
        return expression

    def definition(self, path):
        """Returns the value of a module's constant or alias, or None for any other name."""
        try:
            found = self.package.modules_collection[path]
            is_constant = found.is_attribute and found.parent.is_module
        except (KeyError, griffe.AliasResolutionError):
            return None
        return found.value if is_constant and not isinstance(found.value, griffe.ExprCall) else None
