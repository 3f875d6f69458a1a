"""`run-batch`: answers a file into another, and resumes after an interruption."""
