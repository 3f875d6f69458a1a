import contextlib
import random

import pytest
import zmq

from camshaft.frontend.service.sockets import new_context


@pytest.mark.timeout(60)
def test_closing_never_waits_for_a_peer_that_has_just_gone(tmp_path_factory):
    """It is a race, which the default linger loses within these rounds nearly every time."""
    rng, endpoint = random.Random(0), f"ipc://{tmp_path_factory.mktemp('z')}/s"
    with zmq.Context() as theirs:
        for _ in range(3000):
            context = new_context()
            ours, peer = context.socket(zmq.DEALER, zmq.Socket), theirs.socket(zmq.DEALER)
            ours.bind(endpoint)
            peer.connect(endpoint)
            peer.send(b"hello")
            assert ours.recv() == b"hello"
            peer.close(linger=0)
            for _ in range(rng.randrange(40)):
                with contextlib.suppress(zmq.Again):
                    ours.send(b"unread", zmq.NOBLOCK)
            context.destroy(linger=0)
