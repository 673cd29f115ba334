"""The classes that Triton loads. Written repositories import these modules, so their names stay."""
