"""OpenAI's API: from a body to sequences, and from those to a response."""
