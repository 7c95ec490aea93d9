"""Meridian: two tenants whose accounts share one SQLite database."""
