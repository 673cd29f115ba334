from beamwright.triton_backend.models.core import TritonPythonModel

__all__ = ["TritonPythonModel"]
