"""The socket, the access checks, the configuration and the shape of errors. Nothing here knows a model."""
