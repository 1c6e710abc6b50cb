"""The tasks' annotation files, and how their batches are mixed."""
