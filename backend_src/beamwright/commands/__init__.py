"""One module a command, each with `add_arguments(parser)` and `run(arguments)`.

A module's docstring is its help. Slow imports wait until `run`, so that `--help` is instant.
"""
