"""What an engine offers its callers, whether it runs in this process or in a daemon."""
