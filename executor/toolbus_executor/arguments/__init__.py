"""Turn the text a model wrote into the one value that policy, approval and handler see."""

from .reader import Arguments
from .refusal import InvalidArguments

__all__ = ["Arguments", "InvalidArguments"]
