"""What operators see of requests: metrics and the request log."""
