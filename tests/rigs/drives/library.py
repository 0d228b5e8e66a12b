"""A ``Volumes`` with a test's own options, and what its drives record."""

import os
import types

from nova_serials import conf
from nova_serials.groups import spec as specs
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import lookup
from nova_serials.groups.reading import survey
from nova_serials.volumes import api


class _Options(types.SimpleNamespace):
    def __getitem__(self, name):
        return getattr(self, name)

    def register_opt(self, option, section=None):
        options = self[section] if section else self
        vars(options).setdefault(option.dest, option.default)


def open_volumes(unlisted=True, replicas=(), nova=None, **disk_groups):
    """Return a ``Volumes``, whose state lies beside its ``lock_path``.

    :param nova: Nova's own options, in ``DEFAULT`` and ``libvirt``.
    """
    state = os.path.join(os.path.dirname(disk_groups['lock_path']), 'state')
    given = {
        'disk_groups': {'erase_ahead': False, **disk_groups},
        'replicas': {'state_path': state, **dict(replicas)},
    }
    # oslo.config would share overrides with the whole process.
    sections = {
        section.name: _Options(
            **{o.dest: o.default for o in options}
            | given.get(section.name, {})
        )
        for section, options in conf.list_opts()
    }
    nova = nova or {}
    sections['libvirt'] = _Options(**nova.get('libvirt', {}))
    options = _Options(**nova.get('DEFAULT', {}), **sections)
    return api.Volumes(options, unlisted=unlisted)


def volumes(door):
    """Read the groups' own volumes, replicas too, with their extents."""
    return [v for group in door.overview().groups for v in group.volumes]


def volume(door, name):
    """Read one of those."""
    return lookup.get(survey.Survey(door.groups.settings()), name)[1]


def mirror(door, name):
    """Read a mirror as it is. An unfinished change stays unfinished."""
    (found,) = (m for m in door.overview().mirrors if m.name == name)
    return found


def activate_replica(door, name):
    """Return its device, which ``Volumes`` gives to nobody."""
    (found,) = lookup.activate(survey.Survey(door.groups.settings()), [name])
    return found.device


def place(door, wanted, avoid, single_drive=False):
    """Make a volume on other drives than these, as a mirror would."""
    order = specs.Order(wanted, wanted.name * single_drive, tuple(avoid))
    allocation.create(survey.Survey(door.groups.settings()), [order])
    return volume(door, wanted.name)
