"""The libraries that run a graph: for training, and for prediction."""
