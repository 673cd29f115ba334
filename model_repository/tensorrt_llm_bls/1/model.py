from beamwright.triton_backend.models.bls import TritonPythonModel

__all__ = ["TritonPythonModel"]
