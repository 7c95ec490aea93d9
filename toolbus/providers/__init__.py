"""The shapes of model providers' APIs: tool definitions out, proposed calls in, results back."""

from .formats import FORMATS, definitions
from .names import portable_name
from .responses import Proposal, ProposedCall, all_as_stopped, as_stopped, read_response

__all__ = [
    "FORMATS",
    "Proposal",
    "ProposedCall",
    "all_as_stopped",
    "as_stopped",
    "definitions",
    "portable_name",
    "read_response",
]
