"""The interface of an engine, local or remote, and the queues that stand in front of one."""
