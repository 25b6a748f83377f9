"""Self-supervised pretraining of image encoders by momentum contrast. `moco.api` is the way in from Python."""
