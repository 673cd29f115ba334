"""Guides that list their answers: a `choice` in the request, or a catalogue on the server."""
