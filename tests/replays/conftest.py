import pytest


@pytest.fixture
def no_rule():
    """For tools that name a user in an argument, which registration allows only with a rule."""

    async def allow(ctx, args):
        return True

    return allow
