"""OpenAI's and Anthropic's routes in front of Triton's core model.

body -> conversation -> plan -> Triton -> deltas -> events -> JSON or server-sent events
"""
