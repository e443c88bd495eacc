"""Readers: they turn files into decoded records with their ticks, cut into steps."""
