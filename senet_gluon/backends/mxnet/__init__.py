"""Training with MXNet's own operators and `gluon.Trainer`."""
