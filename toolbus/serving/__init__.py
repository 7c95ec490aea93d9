"""An executor as a process: its toolbox, logs, probes, metrics and signals."""

from .errors import ExecutorFailed
from .executor import run_loop, serve
from .loading import load_toolbox

__all__ = ["ExecutorFailed", "load_toolbox", "run_loop", "serve"]
