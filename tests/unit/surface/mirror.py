"""A host's record of a mirrored volume, so that it can be shown without md."""

import pathlib

STATE_PATH = pathlib.Path(__file__).with_name('state')
NAME = 'mirror'


def record():
    """Write it with the release's private names, which later code may lack."""
    from nova_serials.replicas import copies
    from nova_serials.replicas import model

    replica = model.Replica('A' * 32, model.HEALTHY, 'gone')
    known = ((replica.id, '1'),)
    mirror = model.ReplicaSet(
        *(NAME, 'a' * 32, 'fast', 1 << 20, False, 1),
        model.Spec(1, 1, 1, known),
        model.Status(model.HEALTHY, known, (replica,)),
    ).with_event(0.0, model.NORMAL, 'Created', 'Created with 1 replica')
    copies.HostCopies(str(STATE_PATH)).write(NAME, copies.Copy.of(mirror))
