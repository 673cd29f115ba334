"""Images, which become rows of a prompt table, and audio, which becomes Whisper's input."""
