"""The client's side of a daemon, with the files and messages that both sides share."""
