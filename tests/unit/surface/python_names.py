"""What a program can rely on in the names that the manual lists."""

import contextlib
import dataclasses
import inspect
import pkgutil

_KIND = inspect.Parameter
_POSITIONAL = (_KIND.POSITIONAL_ONLY, _KIND.POSITIONAL_OR_KEYWORD)
_KEYWORD = (_KIND.KEYWORD_ONLY, _KIND.POSITIONAL_OR_KEYWORD)


def resolve(names):
    """Return the objects of those names that exist."""
    found = {}
    for name in names:
        with contextlib.suppress(AttributeError, ModuleNotFoundError):
            found[name] = pkgutil.resolve_name(name)
    return found


def describe(names):
    found = resolve(names)
    return {name: _describe(name, found) for name in found}


def _describe(name, found):
    value = found[name]
    if inspect.isclass(value):
        return _class(value, found)
    if isinstance(value, property):
        return 'property'
    if not callable(value):
        return repr(value)
    described = _signature(value)
    if inspect.isabstract(found.get(name.rpartition('.')[0])):
        # We call a subclass's method, which cannot take one argument more.
        described['overridden with'] = ', '.join(described['keywords'])
    return described


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind in _POSITIONAL + _KEYWORD]
    return {
        'positional': [p.name for p in named if p.kind in _POSITIONAL],
        'keywords': [p.name for p in named if p.kind in _KEYWORD],
        'required': [p.name for p in named if p.default is p.empty],
        'defaults': {
            p.name: repr(p.default) for p in named if p.default is not p.empty
        },
    }


def _class(cls, found):
    listed = [
        name
        for name, other in found.items()
        if inspect.isclass(other) and other in cls.__mro__[1:]
    ]
    foreign = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if not base.__module__.startswith('nova_serials')
    ]
    described = {
        # The bases of another library's class are that library's affair.
        'bases': listed + foreign[:1],
        'required': sorted(getattr(cls, '__abstractmethods__', ())),
    }
    if dataclasses.is_dataclass(cls):
        described['fields'] = [f.name for f in dataclasses.fields(cls)]
        described['constructor'] = _signature(cls)
        described['can'] = [
            method
            for method in ('__eq__', '__hash__', '__lt__')
            if inspect.isfunction(getattr(cls, method))
        ]
    elif hasattr(cls, 'obj_to_primitive'):
        described['fields'] = {
            name: type(field).__name__ for name, field in cls.fields.items()
        }
    elif inspect.isabstract(cls):
        described['constructor'] = _signature(cls)
        # A subclass has to set what is declared and has no value.
        described['required'] += [
            name for name in cls.__annotations__ if not hasattr(cls, name)
        ]
        methods = dict.fromkeys(cls.__abstractmethods__)
        attributes = vars(type('Subclass', (cls,), methods)())
        described['fields'] = {
            name: type(value).__name__
            for name, value in attributes.items()
            if not name.startswith('_')
        }
    return described
