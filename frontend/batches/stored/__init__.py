"""The daemon's files and stored batches, which survive a crash. docs/batch.md describes them."""
