"""The systems that toolbus is compared with. Each module is a server, and has a `caller` for it."""
