"""The supervisor's side of the probe: reading its rings, and what follows from them."""
