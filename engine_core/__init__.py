"""The engine core process: queues, budgets and block numbers. It never sees text or tensors."""
