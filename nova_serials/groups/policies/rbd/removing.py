"""Removing an image, which Ceph does in several steps, through its trash."""

import contextlib
import struct
from typing import Any

from nova_serials.groups import errors
from nova_serials.groups.policies.rbd import client as clients

_TRASH = 'rbd_trash'
# The states of an entry in the trash.
_NORMAL, _MOVING = 0, 1


def prepare(context: Any) -> None:
    """A pool that is full could not create its trash, and so never empty."""
    rados = clients.module('rados')
    with rados.WriteOpCtx() as operation:
        operation.new(rados.LIBRADOS_CREATE_IDEMPOTENT)
        context.operate_write_op(operation, _TRASH)


def remove(context: Any, name: str) -> None:
    """Remove an image, or what a kill has left of its creation or removal."""
    rados, rbd = clients.module('rados'), clients.module('rbd')

    def in_trash() -> list[str]:
        listed = rbd.RBD().trash_list(context)
        return [each['id'] for each in listed if each['name'] == name]

    try:
        for image_id in in_trash():
            # librbd refuses one that a kill has left on its way in.
            with contextlib.suppress(rados.Error):
                set_state(context, image_id, _NORMAL, _MOVING)
        with contextlib.suppress(rbd.ImageNotFound):
            rbd.RBD().remove(context, name)
        # The cluster may be set to keep what is removed.
        for image_id in in_trash():
            with contextlib.suppress(rbd.ImageNotFound):
                rbd.RBD().trash_remove(context, image_id, force=True)
    except rbd.ImageBusy:
        raise errors.in_use(name, 'open') from None
    # librbd also says "not found" when one of its own steps has failed.
    with contextlib.suppress(rados.ObjectNotFound):
        if in_trash() or context.stat(f'rbd_id.{name}'):
            raise errors.Unavailable(
                f'Ceph could not remove the image {name}; see "ceph status"'
            )


def set_state(context: Any, image_id: str, new: int, expected: int) -> None:
    text = image_id.encode()
    request = struct.pack(f'<I{len(text)}sBB', len(text), text, new, expected)
    context.execute(_TRASH, 'rbd', 'trash_state_set', request)
