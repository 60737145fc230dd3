"""The ways in which shards get from one rank to another. Only bytes travel, never pickles."""
