"""Which events need a person, and sending them to --on-event and --webhook."""
