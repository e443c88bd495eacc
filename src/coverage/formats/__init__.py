"""Decodes bytes into records. Every format is first converted to JSON texts, which one decoder reads."""
