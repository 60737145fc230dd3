"""Changing what other packages do, without forking them."""
