"""Code that runs inside workers: hooks, CPU support and the bundled GPT trainer."""
