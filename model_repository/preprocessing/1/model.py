from beamwright.triton_backend.models.preprocessing import TritonPythonModel

__all__ = ["TritonPythonModel"]
