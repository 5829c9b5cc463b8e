"""Graph rewrites. `pipelines` lists the passes that each job runs."""
