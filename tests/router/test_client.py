"""A front end's client while there is no router. test_router.py has it with one."""

import pytest

from raypool.errors import LostError
from raypool.router.client import RouterClient


async def test_without_a_router_a_call_is_lost_and_a_note_fails_no_request():
    client = RouterClient(None)
    client.note_abandoned("a request", 0)
    client.absolve("a request")
    with pytest.raises(LostError, match="restarting"):
        await client.forget({})
