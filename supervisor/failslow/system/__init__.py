"""What the operating system says and does, and threads that wait for it."""
