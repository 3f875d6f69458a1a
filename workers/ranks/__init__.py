"""How the workers that share a model under tensor parallelism combine their results."""
