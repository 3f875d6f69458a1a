"""One loaded model for every program on the machine: the server, its clients, and its files."""
