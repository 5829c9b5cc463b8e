"""The recipe, the loop, checkpoints and MPI."""
