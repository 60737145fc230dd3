"""Redis: the server, the names of the keys, and both ends of what travels through it."""
