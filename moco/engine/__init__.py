"""What pretraining and the linear probe share: options, the run and its resume, the loop, and the executor."""
