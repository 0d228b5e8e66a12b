"""The stored record of a mirrored volume."""

from oslo_versionedobjects import base as ovo_base
from oslo_versionedobjects import fields

from nova_serials.objects import base


@ovo_base.VersionedObjectRegistry.register
class ReplicaSetSpec(base.SerialsObject):
    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {
        'desired': fields.IntegerField(),
        'replication_factor': fields.IntegerField(),
        'consistency_factor': fields.IntegerField(),
        'known': fields.DictOfStringsField(),
    }


@ovo_base.VersionedObjectRegistry.register
class ReplicaSetMember(base.SerialsObject):
    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {
        'id': fields.StringField(),
        'state': fields.StringField(),
        'drive': fields.StringField(nullable=True),
    }


@ovo_base.VersionedObjectRegistry.register
class ReplicaSetStatus(base.SerialsObject):
    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {
        'phase': fields.StringField(),
        'known': fields.DictOfStringsField(),
        'replicas': fields.ListOfObjectsField('ReplicaSetMember'),
        'paused': fields.BooleanField(),
        'waived': fields.BooleanField(),
    }


@ovo_base.VersionedObjectRegistry.register
class ReplicaSetEvent(base.SerialsObject):
    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {
        'time': fields.FloatField(),
        'type': fields.StringField(),
        'reason': fields.StringField(),
        'message': fields.StringField(),
        'count': fields.IntegerField(),
    }


@ovo_base.VersionedObjectRegistry.register
class ReplicaSet(base.SerialsObject):
    # Version 1.0: Initial version
    VERSION = '1.0'

    fields = {
        'name': fields.StringField(),
        'uid': fields.StringField(),
        'group': fields.StringField(),
        'size': fields.IntegerField(),
        'exclusive': fields.BooleanField(),
        'initial_replicas': fields.IntegerField(),
        'spec': fields.ObjectField('ReplicaSetSpec'),
        'status': fields.ObjectField('ReplicaSetStatus'),
        'epoch': fields.IntegerField(),
        'generation': fields.IntegerField(),
        'revision': fields.IntegerField(),
        'events': fields.ListOfObjectsField('ReplicaSetEvent'),
    }
