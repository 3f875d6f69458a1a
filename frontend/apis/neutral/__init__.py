"""What all dialects share: a conversation in, and events out, in no API's terms."""
