"""``Volumes``, with answers that show more than its users need to know."""

import contextlib
import os
import types

from nova_serials import conf
from nova_serials.groups import api as groups_api
from nova_serials.groups import errors
from nova_serials.groups import spec
from nova_serials.groups.pools import allocation
from nova_serials.groups.pools import lookup
from nova_serials.groups.pools import placement
from nova_serials.groups.reading import survey
from nova_serials.replicas import api as replicas_api
from nova_serials.volumes import api


def open_volumes(groups, **replicas):
    # oslo.config would share overrides with the whole process.
    given = {'disk_groups': groups, 'replicas': replicas}
    sections = {
        section.name: types.SimpleNamespace(
            **{o.dest: o.default for o in options}
            | given.get(section.name, {})
        )
        for section, options in conf.list_opts()
    }
    return api.Volumes(types.SimpleNamespace(**sections))


class Groups(groups_api.DiskGroups):
    """Plain volumes, each returned with its extents."""

    def __init__(self, groups_file, unlisted=True, **options):
        state = os.path.join(os.path.dirname(options['lock_path']), 'state')
        super().__init__(
            groups_file, unlisted=unlisted, state_path=state, **options
        )
        self.options = {'groups_file': groups_file, **options}
        self.door = open_volumes(self.options, state_path=state)
        self.door.groups = self.door.mirrors.groups = self

    def scan(self):
        return self.door.snapshot().groups

    def group(self, name):
        return self.door.snapshot().group(name)

    def volumes(self, group=None):
        groups = self.scan() if group is None else [self.group(group)]
        return [volume for each in groups for volume in each.volumes]

    def get(self, name):
        return lookup.get(survey.Survey(self.settings()), name)[1]

    def find(self, name):
        with contextlib.suppress(errors.NotFound):
            return self.get(name)

    def activate(self, name):
        # The door gives nobody a replica.
        lookup.activate(survey.Survey(self.settings()), [name])
        return self.get(name)

    def in_use(self, name):
        return self.door.in_use(name)

    def create(
        self, name, group, size, exclusive=False, single_drive=False, avoid=()
    ):
        wanted = spec.VolumeSpec(name, group, size, exclusive)
        if single_drive or avoid:
            # Only a mirror asks for these.
            order = placement.Order(wanted, name * single_drive, tuple(avoid))
            allocation.create(survey.Survey(self.settings()), [order])
        else:
            self.door.ensure(wanted)
        return self.get(name)

    def extend(self, name, size):
        self.door.extend(name, size)
        return self.get(name)

    def delete(self, name, missing_ok=False, **options):
        with contextlib.suppress(*[errors.NotFound] * missing_ok):
            self.door.delete(name, **options)


class Sets(replicas_api.ReplicaSets):
    """Mirrors, each returned with its record."""

    def __init__(self, groups, state_path, on_quorum_loss='continue', **more):
        options = {
            'state_path': str(state_path),
            'on_quorum_loss': on_quorum_loss,
            **more,
        }
        super().__init__(groups, **options)
        self.door = open_volumes(groups.options, **options)

    get = replicas_api.ReplicaSets.advance

    def sets(self):
        return self.door.snapshot().mirrors

    def find(self, name):
        with contextlib.suppress(errors.VolumeNotFound):
            return self.get(name)

    def resume(self, name):
        self.door.release_writes([name])

    def create(self, name, group, size, replicas, exclusive=False):
        self.door.ensure(
            spec.VolumeSpec(name, group, size, exclusive, replicas)
        )
        return self.get(name)

    def extend(self, name, size):
        self.door.extend(name, size)
        return self.get(name)

    def delete(self, name, missing_ok=False, **options):
        with contextlib.suppress(*[errors.NotFound] * missing_ok):
            self.door.delete(name, **options)
