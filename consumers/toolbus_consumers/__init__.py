"""Readers of the audit and dead-letter topics."""
