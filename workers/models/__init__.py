"""The model, written once against `backends.interface.Ops`. A `ModelConfig` gives its shape."""
