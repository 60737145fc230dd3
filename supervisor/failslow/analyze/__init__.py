"""Reading our own and other tools' logs, with one reader in each file."""
