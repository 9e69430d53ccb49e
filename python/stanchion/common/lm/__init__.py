"""Running a language model: here, on a server, or through a user's function."""
