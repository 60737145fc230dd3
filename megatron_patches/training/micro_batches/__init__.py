"""Shifts for a trainer that knows only even shares of a step's micro-batches."""
