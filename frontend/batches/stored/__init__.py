"""The daemon's files and batches, which survive its death. docs/batch.md describes the folder."""
