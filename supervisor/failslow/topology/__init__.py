"""How ranks are arranged, how work is split among them, and which device runs each."""
