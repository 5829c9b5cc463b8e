"""The graph representation of a network, with tracing, SE block matching and rewrite passes."""
