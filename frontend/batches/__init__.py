"""Runs batch files: files of requests in OpenAI's batch format.

`command/` is `run-batch`, whose state is its output file. `stored/` is the daemon's `/v1/files` and
`/v1/batches`, whose state is a folder. The modules here are what they share.
"""
