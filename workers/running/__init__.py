"""From a step to a batch, and from the back end's outputs to a result."""
