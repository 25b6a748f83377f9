"""The ways to pretrain."""
