"""The base of this package's versioned objects."""

from oslo_versionedobjects import base


class SerialsObject(base.VersionedObject):
    """An object of ours.

    One registry holds Nova's objects and ours by class name, whatever the
    namespace, so no subclass may be named like an object of Nova's.
    """

    OBJ_PROJECT_NAMESPACE = 'nova_serials'
    OBJ_SERIAL_NAMESPACE = 'nova_serials_object'
