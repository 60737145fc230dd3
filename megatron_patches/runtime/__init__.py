"""A worker's side of supervision, whatever it trains."""
