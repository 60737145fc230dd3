"""What this node measures, gathered into one summary for each step."""
