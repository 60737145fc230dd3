"""Requests, and the changes of plan that they or the planner ask for."""
