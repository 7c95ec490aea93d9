"""A whole agent loop. Run it with `python -m examples.agent`."""
