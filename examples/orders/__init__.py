"""Orders: a shop's support tools, whose writes stay safe through crashes and wait for a supervisor."""
