"""The executor: toolbox, gate, ledger, runner and worker."""
