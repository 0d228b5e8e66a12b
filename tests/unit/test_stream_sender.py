"""What the source of a move says when its receiver goes without a word."""

import pytest

from nova_serials.moves import transfer
from nova_serials.moves.hosts import transfer_stream


@pytest.mark.parametrize(
    ('program', 'reason'),
    [('true', 'its nova-compute hung up'), ('false', 'ended with status 1')],
)
def test_an_unresponsive_receiver(program, reason):
    sender = transfer_stream.Sender([program], 'host2', {})

    with pytest.raises(transfer.CopyFailed, match=reason), sender:
        pass
