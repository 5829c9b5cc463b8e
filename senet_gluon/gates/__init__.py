"""Recording gates, and showing what they do."""
