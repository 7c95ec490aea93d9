"""What both ends of the bus agree on."""
