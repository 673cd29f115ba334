from beamwright.triton_backend.models.postprocessing import TritonPythonModel

__all__ = ["TritonPythonModel"]
