"""Pretraining: its options, the task that the loop runs, and what watches over it."""
