"""The code that all dialects share, in terms that belong to no one API."""
