"""The prefix cache's tier on the disk: what to read and write, and when. Workers do the I/O."""
