"""Everything that crosses a process boundary: messages, steps, the ring, and a model's shape."""
