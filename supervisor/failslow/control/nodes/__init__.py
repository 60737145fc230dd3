"""Which nodes are in the job, and whether they and their workers are alive."""
