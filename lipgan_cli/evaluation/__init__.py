"""Sample-quality metrics and feature extractors."""
