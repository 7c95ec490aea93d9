"""How toolbus behaves away from the usual workload: larger, longer, slower, and under a flood."""
