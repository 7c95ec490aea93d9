"""An executor as a process: its toolbox, logs, probes, metrics and signals."""

from .errors import ExecutorFailed
from .executor import serve
from .loading import load_toolbox

__all__ = ["ExecutorFailed", "load_toolbox", "serve"]
