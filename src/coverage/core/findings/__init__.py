"""Data-quality findings: their items, and their aggregation."""
