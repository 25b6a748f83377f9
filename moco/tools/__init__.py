"""The commands around training: checking and packing data, and using a trained backbone."""
