"""One line in a Trainer. Each module here imports its framework, so import the one that you use."""
