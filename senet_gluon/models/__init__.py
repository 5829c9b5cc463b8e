"""Building SE-ResNets, adding SE to other networks, and importing weights."""
