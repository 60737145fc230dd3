"""What a run shows of itself: the HTML report, Prometheus metrics and tracked curves."""
