"""Other people's clients against a real server. They have environments of their own."""
