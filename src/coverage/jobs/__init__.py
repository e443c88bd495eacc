"""Replays, the worker and the other jobs that write a history."""
