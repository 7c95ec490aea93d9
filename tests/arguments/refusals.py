import json

import pytest

from toolbus_executor.arguments import InvalidArguments


def encode(sent):
    return sent if isinstance(sent, bytes) else json.dumps(sent, separators=(",", ":")).encode()


def refusal(arguments, sent):
    """The sentence, after checking what holds for all of them."""
    with pytest.raises(InvalidArguments) as caught:
        arguments.read(encode(sent))
    text = str(caught.value)
    assert len(text) <= 400
    assert text.isprintable()
    assert "SECRET" not in text.upper()
    return text
