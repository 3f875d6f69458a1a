"""Communication among the workers that share a model under tensor parallelism."""
