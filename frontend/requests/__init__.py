"""The forms that a prompt takes, and the checks that a request's values go through."""
