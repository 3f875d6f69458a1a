"""The engine that runs a model in child processes of this one."""
