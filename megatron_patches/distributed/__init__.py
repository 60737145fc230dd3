"""The ranks as a whole: how they are arranged, and what they do together."""
