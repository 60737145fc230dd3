"""What the controller, the agents and the workers say to each other."""
