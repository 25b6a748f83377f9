"""Judging a backbone: features, kNN, scores, and health without labels."""
