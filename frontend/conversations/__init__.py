"""The Responses API's conversations in the state folder: finished and background responses."""
