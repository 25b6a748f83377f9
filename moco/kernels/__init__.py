"""The hot operations. Each is defined in plain PyTorch (`norm`, `views`) and has a Triton twin (`*_triton`)."""
