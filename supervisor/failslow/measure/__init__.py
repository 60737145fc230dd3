"""What is measured in a step, and what follows directly from it."""
