"""Which state is good, what follows a failure, and the next launch."""
