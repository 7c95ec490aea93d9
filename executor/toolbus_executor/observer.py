"""Where an executor reports its numbers. `toolbus run` gives one that keeps metrics."""


class Observer:
    def answered(self, tool: str, code: str, seconds: float) -> None:
        """`tool` is a registered name, or empty: never one that a model made up."""

    def rejected(self, reason: str) -> None:
        """A record could not be decoded or authenticated."""

    def ledger_answered(self, seconds: float) -> None:
        """One batch went to Redis and back."""
